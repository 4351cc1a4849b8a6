def pytest_generate_tests(metafunc):
    """`model` is each of a module's `MODELS`. `ranged` is each that its `RANGED` names, or with --everywhere all."""
    module = metafunc.module
    for argument in {"model", "ranged"} & set(metafunc.fixturenames):
        names = list(module.MODELS if argument == "model" or metafunc.config.getoption("everywhere") else module.RANGED)
        metafunc.parametrize(argument, [module.MODELS[name] for name in names], ids=names)
