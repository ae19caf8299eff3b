import itertools

import numpy as np
import pytest

import relaxvm
from relaxvm import Error
from tests.frontend.onnx.ml.models import MODES, compare, floats, model_of, node, random_trees, votes
from tests.support import every_target, kernel_calls, onnx_runtime, run

TINY = float(np.finfo(np.float32).smallest_subnormal)
THRESHOLDS = [-np.inf, -1.5, -TINY, -0.0, 0.0, TINY, 0.1, 1, 2, np.inf, np.nan]
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [1, 0, 0],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "n_targets": 1,
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
}


def around_thresholds(rng, rows, dtype="float32"):
    """Each value is a threshold, or the number just beside one."""
    exact = np.array(THRESHOLDS, dtype)
    values = [exact, np.nextafter(exact, np.array(np.inf, dtype)), np.nextafter(exact, np.array(-np.inf, dtype))]
    return rng.choice(np.concatenate(values), (rows, 4))


def regressor(rng, trees=11, targets=1, targets_of=lambda *_: [0], modes=MODES, **attributes):
    nodes, leaves = random_trees(rng, trees, 4, THRESHOLDS, modes)
    weights = votes("target", leaves, targets_of, rng.standard_normal)
    return node("TreeEnsembleRegressor", n_targets=targets, **nodes, **weights, **attributes)


@every_target
def test_every_mode_compares_exactly_and_leaves_add_up_in_order(target):
    rng = np.random.default_rng(0)
    x = around_thresholds(rng, 1100)
    model = model_of([regressor(rng, 43)], x)
    executable = relaxvm.compile(model, target)
    for rows in (x, x[:1], x[:7], x[:0]):
        np.testing.assert_array_equal(run(executable, rows)[0], onnx_runtime(model, rows)[0], strict=True)


@pytest.mark.parametrize("template", ["trees", "generic"])
@pytest.mark.sampled
def test_targets_and_aggregate_functions(template):
    rng = np.random.default_rng(1)

    def some(*_):
        return rng.choice(4, rng.integers(1, 3), replace=False)

    common = {"modes": MODES[:4]}
    nodes = [
        regressor(rng, 1, targets_of=lambda *_: [0, 0], post_transform="LOGISTIC", base_values=[0.5], **common),
        regressor(rng, 3, 19, lambda *_: range(19), aggregate_function="AVERAGE", **common),
        regressor(rng, 26, 3, lambda tree, _: [tree // 3 % 3], aggregate_function="MAX", **common),
        regressor(rng, 2, 5, some, aggregate_function="MIN", base_values=floats(rng, 5), **common),
        regressor(rng, 2, 5, some, post_transform="SOFTMAX_ZERO", **common),
    ]
    configs = {f"y{number}_0": {"template": template} for number in range(3)}
    executable = compare(nodes, around_thresholds(rng, 45), configs=configs)
    assert template in {kernel.template for kernel in executable.program.debug_info.kernels.values()}


def test_doubles_keep_their_precision():
    rng = np.random.default_rng(2)
    nodes, leaves = random_trees(rng, 9, 4, THRESHOLDS)
    weights = votes("class", leaves, lambda *_: range(3), rng.random)
    nodes["nodes_values_as_tensor"] = np.float64(nodes.pop("nodes_values"))
    weights["class_weights_as_tensor"] = np.float64(weights.pop("class_weights"))
    others = {"classlabels_int64s": [4, 9, 2], "base_values_as_tensor": rng.random(3)}
    compare([node("TreeEnsembleClassifier", **nodes, **weights, **others)], around_thresholds(rng, 200, "float64"))


def test_integers_are_compared_as_float32():
    rng = np.random.default_rng(3)
    nodes, leaves = random_trees(rng, 9, 4, [-1, 0.5, 2, 2**24])
    weights = votes("class", leaves, lambda tree, _: [tree // 3 % 3], rng.standard_normal)
    classifier = node("TreeEnsembleClassifier", **nodes, **weights, classlabels_int64s=[4, 9, 2])
    compare([classifier], rng.choice([-2, -1, 0, 2, 3, 2**24, 2**24 + 1, 2**24 + 2], (200, 4)), opset=1)


def classifier(rng, classes, targets_of, low, base, transform):
    nodes, leaves = random_trees(rng, 2, 4, [-1, 0, 1], MODES[:1], branches=4)
    weights = votes("class", leaves, targets_of, lambda: rng.uniform(low, 0.5))
    others = {"base_values": rng.uniform(0, 0.1, base).tolist(), "post_transform": transform}
    return node("TreeEnsembleClassifier", **nodes, **weights, classlabels_int64s=[7, 5, 6, 9][:classes], **others)


def test_classifiers_as_converters_write_them():
    rng = np.random.default_rng(4)
    nodes = [
        classifier(rng, 2, lambda *_: [0], 0, 0, "NONE"),  # a forest
        classifier(rng, 2, lambda *_: [0], -0.5, 1, "LOGISTIC"),  # boosting
        classifier(rng, 2, lambda *_: [0, 1], -0.5, 0, "SOFTMAX"),
        classifier(rng, 4, lambda *_: [rng.integers(4)], -2, 0, "NONE"),  # a class with no vote cannot win
    ]
    compare(nodes, rng.standard_normal((60, 4), np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
def test_every_kind_of_classifier(transform):
    rng = np.random.default_rng(5)
    kinds = [(1, [0]), (2, [0]), (2, [1]), (2, [0, 1]), (3, [0, 2]), (3, [0, 1, 2])]
    nodes = [
        classifier(rng, classes, lambda *_, targets=targets: targets, low, base, transform)
        for (classes, targets), low, base in itertools.product(kinds, [0, -0.5], range(4))
        if base in (0, classes) or (base, classes) == (1, 2)
    ]
    for classes, base in [(2, 0), (2, 2), (4, 0), (4, 4)]:
        nodes.append(classifier(rng, classes, lambda *_, classes=classes: [rng.integers(classes)], -1, base, transform))
    compare(nodes, rng.standard_normal((200, 4), np.float32))


def test_a_chain_of_equalities_becomes_one_test_for_each_word_of_bits():
    """Each of 70 categories leads to its own copy of one subtree, as LightGBM's converter writes a set."""
    rows = []
    for link, category in enumerate(range(0, 140, 2)):
        at = 4 * link
        rows += [(at, "BRANCH_EQ", 0, category, at + 1, at + 4), (at + 1, "BRANCH_LT", 1, 0, at + 2, at + 3)]
        rows += [(at + 2, "LEAF", 0, 0, 0, 0), (at + 3, "LEAF", 0, 0, 0, 0)]
    rows.append((280, "LEAF", 0, 0, 0, 0))
    ids, modes, features, values, trues, falses = map(list, zip(*rows, strict=True))
    leaves = [number for number in ids if modes[number] == "LEAF"]
    attributes = {
        **{"nodes_treeids": [0] * len(ids), "nodes_nodeids": ids, "nodes_modes": modes, "nodes_featureids": features},
        **{"nodes_values": [*map(float, values)], "nodes_truenodeids": trues, "nodes_falsenodeids": falses},
        **{"target_treeids": [0] * len(leaves), "target_nodeids": leaves, "target_ids": [0] * len(leaves)},
        "target_weights": [float(leaf % 4) for leaf in leaves],
    }
    x = np.float32([*itertools.product([*range(-1, 142), 0.5, np.nan], [-1, 1])])
    executable = compare([node("TreeEnsembleRegressor", n_targets=1, **attributes)], x)
    assert [len(array) for array in executable.program.constants if array.shape[1:] == (4,)] == [1 + 2 * (3 + 1)]


@pytest.mark.parametrize(
    ("dtype", "target"),
    [("float32", "llvm"), ("float64", "llvm"), pytest.param("float32", "cuda", marks=pytest.mark.gpu)],
)
def test_the_newest_operator_with_sets(dtype, target):
    rng = np.random.default_rng(6)
    count, trees = 7, 5
    modes = rng.choice([0, 1, 2, 3, 4, 5, 6, 6, 6], count * trees).astype(np.uint8)
    sets = [[*rng.choice(45, rng.integers(1, 30), replace=False) - 3, np.nan] for _ in range(sum(modes == 6))]
    sides = {}
    for side, name in enumerate(["true", "false"]):
        places = [(tree, 2 * at + 1 + side) for tree in range(trees) for at in range(count)]
        sides[f"nodes_{name}leafs"] = [int(at >= count) for _, at in places]
        sides[f"nodes_{name}nodeids"] = [
            tree * count + at if at < count else tree * 8 + at - count for tree, at in places
        ]
    ensemble = node(
        "TreeEnsemble",
        n_targets=3,
        aggregate_function=0,
        post_transform=2,
        tree_roots=[*range(0, count * trees, count)],
        nodes_modes=modes,
        nodes_featureids=rng.integers(2, size=len(modes)).tolist(),
        nodes_splits=rng.integers(-3, 42, len(modes)).astype(dtype),
        nodes_missing_value_tracks_true=rng.integers(2, size=len(modes)).tolist(),
        membership_values=np.concatenate(sets).astype(dtype),
        leaf_targetids=rng.integers(3, size=8 * trees).tolist(),
        leaf_weights=rng.standard_normal(8 * trees).astype(dtype),
        **sides,
    )
    compare([ensemble], rng.choice([*range(-4, 43), *[np.nan] * 5], (400, 2)).astype(dtype), target, opset=5)


def test_a_thousand_deep_trees_are_one_kernel_with_no_intermediate_tensor():
    rng = np.random.default_rng(7)
    nodes, leaves = random_trees(rng, 20, 4, [-3, -2.5], ["BRANCH_GT"], branches=70, lopsided=True)
    attributes = nodes | votes("target", leaves, lambda *_: [0], rng.standard_normal)
    for name, column in attributes.items():
        is_id = name.endswith("treeids")
        attributes[name] = [tree + 60 * copy for copy in range(50) for tree in column] if is_id else column * 50
    executable = compare(
        [node("TreeEnsembleRegressor", n_targets=1, **attributes)], np.float32(rng.normal(0, 2, (99, 4)))
    )
    assert (len(kernel_calls(executable)), executable.program.function("main").storages) == (1, ())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "node 0 of tree 0 is its own descendant"),
        ({"nodes_modes": ["BRANCH_LT"] * 2 + ["LEAF"], "nodes_falsenodeids": [2, 2, 0]}, "of tree 0 is its own desc"),
        ({"nodes_falsenodeids": [5, 0, 0]}, "'nodes_falsenodeids' names node 5 of tree 0, which does not exist"),
        ({"nodes_treeids": [0, 0, 1]}, "'nodes_falsenodeids' names node 2 of tree 0, which does not exist"),
        ({"nodes_nodeids": [0, 1, 1]}, "node 1 of tree 0 is defined twice"),
        ({"nodes_values": [0.0]}, "'nodes_values' has 1 entries, but needs 3"),
        ({"nodes_values_as_tensor": np.zeros(3)}, "both 'nodes_values' and 'nodes_values_as_tensor'"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "the mode 'BRANCH' is not supported"),
        ({"nodes_featureids": [-1, 0, 0]}, "a node tests feature -1"),
        ({"nodes_featureids": [2, 0, 0]}, r"it tests feature 2, but its input has shape \[n, 2\]"),
        ({"target_treeids": [0, 4]}, "'target_nodeids' names node 2 of tree 4, which does not exist"),
        ({"target_ids": [0, 1]}, "a leaf has a weight for target 1, but there are 1 targets"),
        ({"n_targets": 0}, "it cannot have 0 targets"),
        ({"base_values": [1.0, 2.0]}, "'base_values' has 2 entries, but needs 1"),
        ({"aggregate_function": "MEDIAN"}, "the aggregate_function 'MEDIAN' is not supported"),
    ],
)
def test_malformed_trees_are_refused(changes, message):
    model = model_of([node("TreeEnsembleRegressor", **STUMP | changes)], np.zeros((1, 2), np.float32))
    with pytest.raises(Error, match=rf"node 'y0_0' \(TreeEnsembleRegressor\): .*{message}"):
        relaxvm.compile(model)


def test_too_few_features_are_refused_when_the_model_runs():
    model = model_of([node("TreeEnsembleRegressor", **STUMP)], np.zeros((1, 2), np.float32))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "features"
    executable = relaxvm.compile(model)
    assert run(executable, np.float32([[0, 1, 0], [1, 0, 1]]))[0].tolist() == [[2], [1]]
    with pytest.raises(Error, match=r"it tests feature 1, but its input has shape \[3, 1\]"):
        run(executable, np.zeros((3, 1), np.float32))
