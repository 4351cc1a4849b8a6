def pytest_generate_tests(metafunc):
    """A module's `MODELS` are each a `ranged` one if its `RANGED` names them, else a `model`. --everywhere has both."""
    module, everywhere = metafunc.module, metafunc.config.getoption("everywhere")
    for argument in {"model", "ranged"} & set(metafunc.fixturenames):
        names = [name for name in module.MODELS if everywhere or (name in module.RANGED) == (argument == "ranged")]
        metafunc.parametrize(argument, [module.MODELS[name] for name in names], ids=names)
