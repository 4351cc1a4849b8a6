"""Do the models of scikit-learn, XGBoost and LightGBM agree with ONNX Runtime, and how long do they take beside it?

pip install scikit-learn pandas skl2onnx xgboost lightgbm onnxmltools  # Only `export` needs these.
python -m benchmarks.compiler.estimators export estimators
python -m benchmarks.compiler.estimators check estimators --device cpu

Each is converted with the default options, so a classifier ends in a ZipMap. Labels are strings, except XGBoost's.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

_TRAINED, _TESTED = 2500, 1000
_TOLERANCE = 1e-4
_WORDS = np.array(["north", "south", "east", "west"], object)


def _exports() -> Iterator[tuple[str, Any, dict[str, np.ndarray]]]:
    """Each model's name, its proto, and samples that it was not trained on."""
    import lightgbm
    import onnxmltools
    import pandas as pd
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from skl2onnx import to_onnx
    from sklearn import compose, decomposition, ensemble, impute, linear_model, naive_bayes, neural_network, svm
    from sklearn import preprocessing as steps
    from sklearn.datasets import make_classification
    from sklearn.pipeline import make_pipeline

    np.random.seed(0)  # noqa: NPY002 (every estimator draws from this one)
    x, classes = make_classification(_TRAINED + _TESTED, 30, n_informative=12, n_classes=3, flip_y=0.2)
    x, rng = x.astype(np.float32), np.random.default_rng(0)
    words, amounts = _WORDS[classes], x[:, :5].sum(1) + classes
    gaps = np.where(rng.random(x.shape) < 0.05, np.nan, x)
    kinds = np.column_stack([rng.integers(20, size=len(x)) * 3 + classes, gaps[:, 1:]]).astype(np.float32)
    frame = pd.DataFrame({"age": gaps[:, 0], "fare": x[:, 1], "port": _WORDS[rng.integers(2, size=len(x)) + classes]})
    columns = compose.make_column_transformer(
        (make_pipeline(impute.SimpleImputer(), steps.StandardScaler()), ["age", "fare"]),
        (steps.OneHotEncoder(handle_unknown="ignore"), ["port"]),
    )
    estimators = {
        "logistic-regression": (make_pipeline(steps.StandardScaler(), linear_model.LogisticRegression()), x, words),
        "ridge": (make_pipeline(impute.SimpleImputer(), steps.Normalizer(), linear_model.Ridge()), gaps, amounts),
        "naive-bayes": (naive_bayes.GaussianNB(), x, words),
        "perceptron": (neural_network.MLPClassifier(max_iter=20), x, words),
        "svc": (make_pipeline(decomposition.PCA(12), svm.SVC()), x, words),
        "svc-probabilities": (svm.SVC(probability=True), x, words),
        "svr": (svm.SVR(), x, amounts),
        "gradient-boosting": (ensemble.GradientBoostingClassifier(), x, _WORDS[classes % 2]),
        "extra-trees": (ensemble.ExtraTreesRegressor(50), x, amounts),
        "random-forest-500x30": (ensemble.RandomForestClassifier(500, max_depth=30), x, words),
        "mixed-columns": (make_pipeline(columns, ensemble.RandomForestClassifier()), frame, words),
    }
    for name, (estimator, data, targets) in estimators.items():
        model = to_onnx(estimator.fit(data[:_TRAINED], targets[:_TRAINED]), data[:1])
        tested = data[_TRAINED:]
        yield name, model, {key: tested[[key]].to_numpy() for key in frame} if data is frame else {"X": tested}
    types = [("X", FloatTensorType([None, x.shape[1]]))]
    booster = xgboost.XGBClassifier().fit(gaps[:_TRAINED], classes[:_TRAINED])
    yield "xgboost", onnxmltools.convert_xgboost(booster, initial_types=types), {"X": gaps[_TRAINED:]}
    booster = lightgbm.LGBMClassifier(verbose=-1, min_data_per_group=10)
    booster.fit(kinds[:_TRAINED], words[:_TRAINED], categorical_feature=[0])
    yield "lightgbm", onnxmltools.convert_lightgbm(booster, initial_types=types), {"X": kinds[_TRAINED:]}


def export(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, model, feeds in _exports():
        (folder / f"{name}.onnx").write_bytes(model.SerializeToString())
        np.savez(folder / f"{name}.npz", **{key: x.astype(str) if x.dtype == object else x for key, x in feeds.items()})


def _error(actual: Any, expected: Any) -> float:
    """The largest error, as a share of the largest number. Any other difference counts as infinite."""
    if isinstance(expected, list):
        if [list(row) for row in actual] != [list(row) for row in expected]:
            return np.inf
        actual, expected = (np.array([list(row.values()) for row in rows]) for rows in (actual, expected))
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.inf
    if expected.dtype.kind != "f":
        return 0 if (actual == expected).all() else np.inf
    return float(abs(actual - expected).max() / abs(expected).max())


def _milliseconds(run: Callable[..., object], *arguments: object) -> float:
    """The median of the runs that fit in a fifth of a second, and of at least five."""
    times: list[float] = []
    while len(times) < 5 or sum(times) < 0.2:
        start = time.perf_counter()
        run(*arguments)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def check(source: Path, device: str, precision: str | None) -> bool:
    import onnxruntime

    import trivet

    feeds = {
        key: x.astype(object) if x.dtype.kind == "U" else x for key, x in np.load(source.with_suffix(".npz")).items()
    }
    batches = feeds, {key: x[:1] for key, x in feeds.items()}
    onnxruntime.set_default_logger_severity(3)
    start = time.perf_counter()
    with trivet.load(
        source, device, precision=precision, max_shapes={key: x.shape for key, x in feeds.items()}
    ) as session:
        seconds = time.perf_counter() - start
        results = [session.run(batch).values() for batch in batches]
        ours = [_milliseconds(session.run, batch) for batch in batches]
    peer = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Its threads add up trees in another order, which breaks tied votes otherwise.
    wanted = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, feeds)
    theirs = [_milliseconds(peer.run, None, batch) for batch in batches]
    errors = [_error(a, b[: len(a)]) for result in results for a, b in zip(result, wanted, strict=True)]
    error = float(np.max(errors))
    times = "".join(f"{a:10.3f}{b:10.3f}" for a, b in zip(ours, theirs, strict=True))
    print(f"{source.stem:22}{error:9.1e}{seconds:9.1f}{times}{'' if error <= _TOLERANCE else '  WRONG'}", flush=True)
    return error <= _TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["export", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision")
    args = parser.parse_args()
    if args.action == "export":
        return export(args.folder)
    if not (sources := sorted(args.folder.glob("*.onnx"))):
        parser.error(f"{args.folder} has no models. Run `export` first.")
    print(f"{'':40}{f'{_TESTED} samples, ms':>20}{'1 sample, ms':>20}")
    print(f"{'Model':22}{'Error':>9}{'Load, s':>9}" + f"{'Trivet':>10}{'ORT':>10}" * 2)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRIVET_CACHE"] = cache  # So that loading includes compiling.
        agreed = [check(source, args.device, args.precision) for source in sources]
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
