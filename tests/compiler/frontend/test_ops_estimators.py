"""The linear models, support vector machines, scalers and encoders of `ai.onnx.ml`."""

import numpy as np
import pytest

import trivet
from tests.helpers.backends import BACKENDS
from tests.helpers.estimators import awkward, check, ml_node, model_of, support_vectors
from tests.helpers.oracle import reference
from trivet.errors import InputError, ModelError

CPU = BACKENDS["cpu"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x():
    return np.random.default_rng(1).standard_normal((21, 5), np.float32)


@pytest.mark.parametrize(
    ("rows", "classes", "transform"), [(3, 3, "SOFTMAX"), (2, 2, "LOGISTIC"), (1, 2, "SOFTMAX"), (1, 2, "LOGISTIC")]
)
def test_linear_classifier(rng, x, transform, rows, classes):
    weights = {"coefficients": rng.standard_normal((rows, 5)), "intercepts": rng.standard_normal(rows)}
    check(
        CPU, ml_node("LinearClassifier", **weights, classlabels_ints=[9, 4, 6][:classes], post_transform=transform), x
    )


@pytest.mark.parametrize(("targets", "transform"), [(1, "NONE"), (1, "LOGISTIC"), (3, "SOFTMAX"), (2, "PROBIT")])
def test_linear_regressor(rng, x, targets, transform):
    weights = {"coefficients": rng.standard_normal((targets, 5)) / 100, "intercepts": [0.15, 0.85, 0.5][:targets]}
    check(CPU, ml_node("LinearRegressor", **weights, targets=targets, post_transform=transform), x)


@pytest.mark.parametrize("x", [np.arange(5.0), np.arange(10).reshape(2, 5)], ids=["one sample", "integers"])
def test_other_samples(rng, x):
    weights = {"coefficients": rng.standard_normal((3, 5)), "intercepts": rng.standard_normal(3)}
    check(CPU, ml_node("LinearClassifier", **weights, classlabels_ints=[9, 4, 6]), x)


@pytest.mark.dealt(4)
def test_fp16_leaves_large_features_alone(rng, x, backend):
    check(backend, ml_node("LinearRegressor", coefficients=rng.standard_normal(5)), x * 1e6, precision="fp16")


@pytest.mark.parametrize(("kernel", "classes"), [("LINEAR", 2), ("POLY", 4), ("SIGMOID", 3)])
def test_svm_classifier(rng, x, kernel, classes):
    check(CPU, ml_node("SVMClassifier", **support_vectors(rng, classes, 5, kernel)), x)


@pytest.mark.dealt(4)
@pytest.mark.parametrize(("classes", "precision"), [(2, None), (5, "fp16")])
def test_svm_probabilities(rng, x, backend, classes, precision):
    attributes = support_vectors(rng, classes, 5, "RBF")
    platt = {
        "prob_a": rng.uniform(-6, -1, len(attributes["rho"])),
        "prob_b": rng.standard_normal(len(attributes["rho"])),
    }
    check(backend, ml_node("SVMClassifier", **attributes, **platt), x, precision=precision)


@pytest.mark.parametrize("transform", ["LOGISTIC", "SOFTMAX"])
def test_svm_transforms_of_two_classes(rng, x, transform):
    check(CPU, ml_node("SVMClassifier", **support_vectors(rng, 2, 5, "RBF"), post_transform=transform), x)


@pytest.mark.parametrize(("classes", "least"), [(2, 0), (2, -1), (3, -1)])
def test_svm_without_vectors(rng, x, classes, least):
    weights = {"coefficients": rng.uniform(least, 1, (classes, 5)), "rho": [0.1], "kernel_params": [0.0] * 3}
    check(CPU, ml_node("SVMClassifier", **weights, classlabels_ints=[9, 4, 6][:classes]), x)


@pytest.mark.parametrize(
    ("kernel", "degree", "one_class"), [("POLY", 2.5, 0), ("RBF", 0, 0), ("RBF", 0, 1), (None, 0, 0)]
)
def test_svm_regressor(rng, x, kernel, degree, one_class):
    vectors = {"n_supports": 5, "support_vectors": rng.standard_normal((5, 5)), "kernel_type": kernel} if kernel else {}
    weights = {"coefficients": rng.standard_normal(5), "rho": [0.1], "kernel_params": [0.2, 4.0, float(degree)]}
    check(CPU, ml_node("SVMRegressor", **vectors, **weights, one_class=one_class), x)


@pytest.mark.dealt(4)
def test_rbf_far_from_zero(rng, x, backend):
    attributes = support_vectors(rng, 3, 5, "RBF")
    attributes["support_vectors"] += 1000
    check(backend, ml_node("SVMClassifier", **attributes), x + 1000)


@pytest.mark.parametrize(("dtype", "count"), [(np.float32, 5), (np.float64, 5), (np.int64, 1)])
def test_scaler(rng, x, dtype, count):
    node = ml_node("Scaler", offset=rng.standard_normal(count), scale=rng.standard_normal(count))
    check(CPU, node, (x * 9).astype(dtype), error=0)


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_normalizer(x, norm):
    x[0], x[1], x[2, 1] = 0, -abs(x[1]), np.nan
    check(CPU, ml_node("Normalizer", norm=norm), x)


@pytest.mark.parametrize(("replaced", "imputed"), [(np.nan, [5.0, 6.0, 7.0, 8.0]), (0.1, [9.0])])
def test_imputer(replaced, imputed):
    node = ml_node("Imputer", replaced_value_float=replaced, imputed_value_floats=imputed)
    check(CPU, node, awkward(np.float32).reshape(5, 4), error=0)


def test_imputer_of_integers():
    node = ml_node("Imputer", replaced_value_int64=2**24 + 1, imputed_value_int64s=[5, 6])
    check(CPU, node, awkward(np.int64).reshape(4, 2))


def test_binarizer():
    check(CPU, ml_node("Binarizer", threshold=0.1), awkward(np.float32)[:-1], error=0)


@pytest.mark.parametrize("shape", [(6,), (2, 3, 6)])
def test_array_feature_extractor(rng, shape):
    feeds = {"x": rng.standard_normal(shape), "i": np.array([[5, 0], [2, 2]])}
    check(CPU, ml_node("ArrayFeatureExtractor", feeds), feeds, error=0)


def test_feature_vectorizer_pads_and_crops(x):
    feeds = {"x": x, "b": x[:, :2].copy(), "c": x[:, :4].reshape(-1, 2, 2).copy()}
    check(CPU, ml_node("FeatureVectorizer", feeds, inputdimensions=[3, 4, 4]), feeds, error=0)


def test_one_hot_encoder(backend):
    x = np.array([[0, -0.5, 1.9], [-2, 7, np.nan], [1e30, -np.inf, 4]], np.float32)
    check(backend, ml_node("OneHotEncoder", cats_int64s=[4, 0, 1, -2]), x, error=0)


def test_an_unknown_category_may_be_an_error():
    node, feeds = ml_node("OneHotEncoder", cats_int64s=[4, 0, 1], zeros=0), {"x": np.array([1, 4, 0])}
    check(CPU, node, feeds, error=0)
    with pytest.raises(InputError, match="OneHotEncoder"):
        CPU.run(model_of(node, feeds), {"x": np.array([1, 2, 0])})


@pytest.mark.parametrize("count", [1, 33, 2000])
def test_label_encoder(rng, count):
    keys = (rng.permutation(2 * count)[:count] - count) << 33
    node = ml_node("LabelEncoder", keys_int64s=keys, values_floats=rng.standard_normal(count), default_float=7.0)
    check(CPU, node, np.arange(-count - 1, count + 1) << 33, error=0)


@pytest.mark.parametrize("version", [2, 4])
@pytest.mark.dealt(4)
def test_label_encoder_of_floats(backend, version):
    keys = np.array([2, np.nan, 0.1, -np.inf, 2, 0], np.float32)
    check(backend, ml_node("LabelEncoder", keys_floats=keys, values_int64s=range(6)), awkward(np.float32), version)


def test_label_encoder_of_tensors():
    tables = {"keys_tensor": np.array([2, np.nan, 0.1]), "values_tensor": np.array([5.5, 6, 7])}
    check(CPU, ml_node("LabelEncoder", **tables, default_tensor=np.array([9.0])), awkward(np.float64), 4, error=0)


WORDS = np.array([["b", "é", ""], ["unseen", "a", "b"]], object)


@pytest.mark.parametrize(
    ("op", "version", "x", "attributes"),
    [
        ("OneHotEncoder", 1, WORDS, {"cats_strings": ["é", "b", "c"]}),
        ("CategoryMapper", 1, WORDS, {"cats_strings": ["é", "b", "b"], "cats_int64s": [4, 5, 6]}),
        ("CategoryMapper", 1, np.arange(7), {"cats_strings": ["é", "b", "c"], "cats_int64s": [4, 5, 5]}),
        ("LabelEncoder", 1, WORDS, {"classes_strings": ["é", "b"]}),
        ("LabelEncoder", 2, WORDS, {"keys_strings": ["a", "b"], "values_strings": ["b", "c"], "default_string": "?"}),
        ("LabelEncoder", 4, np.arange(3), {"keys_int64s": [2, 0], "values_strings": ["b", "c"]}),
    ],
)
def test_encoders_of_strings(op, version, x, attributes):
    check(CPU, ml_node(op, **attributes), x, version)


@pytest.mark.parametrize("labels", [{"classlabels_strings": ["b", "é", "a"]}, {"classlabels_ints": [9, 4, 6]}])
def test_labels_and_zip_map(rng, x, labels):
    weights = {"coefficients": rng.standard_normal((3, 5)), "intercepts": rng.standard_normal(3)}
    keys = {name.replace("ints", "int64s"): value for name, value in labels.items()}
    nodes = [ml_node("LinearClassifier", outputs=["label", "p"], **weights, **labels), ml_node("ZipMap", ["p"], **keys)]
    model = model_of(nodes, {"x": x})
    with trivet.load(model, device="cpu") as session:
        for feeds in {"x": x}, {"x": x[:3]}, {"x": x[:1]}:
            results, (label, maps) = session.run(feeds), reference(model, feeds)
            np.testing.assert_array_equal(results["label"], label, strict=True)
            assert results["y"] == [pytest.approx(each, abs=1e-5) for each in maps]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (ml_node("LinearRegressor", coefficients=[1.0] * 4), "coefficients has 4 values, and should have 5"),
        (ml_node("Scaler", offset=[1.0] * 2, scale=[1.0] * 2), "offset has 2 values"),
        (ml_node("Normalizer", norm="L3"), "none of MAX, L1, L2"),
        (ml_node("SVMRegressor", n_supports=2, coefficients=[1.0] * 2), "support_vectors has 0 values"),
        (ml_node("LabelEncoder", keys_floats=[1.0], values_floats=[1.0, 2.0]), "1 keys and 2 values"),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_malformed_nodes(x, node, message):
    model = model_of(node, {"x": x})
    model.graph.output[0].type.tensor_type.elem_type = 1
    with pytest.raises(ModelError, match=message):
        CPU.run(model, {"x": x})
