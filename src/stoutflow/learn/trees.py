"""A sum of decision trees as plain data, whichever library fitted it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from stoutflow.files.stored import StoredModel
from stoutflow.jit import njit
from stoutflow.learn import masks

Floats = NDArray[np.float64]
LEAF = -1
_BLOCK = 256  # rows that go through each tree together, while it is in the processor's cache


class Nodes(NamedTuple):
    """The arrays of `Trees`, for compiled code."""

    roots: NDArray[np.int32]
    feature: NDArray[np.int32]
    threshold: Floats
    left: NDArray[np.int32]
    right: NDArray[np.int32]
    value: Floats


class Trees(StoredModel):
    """`base` plus one leaf value from each tree, added in order, in float64.

    A row goes left where its feature is at most the threshold. Inputs must not be NaN.
    """

    kind: Literal["trees"] = "trees"
    width: Annotated[int, Field(ge=1, le=100_000)]  # number of features
    single: bool = False  # features are rounded to float32 first, as scikit-learn does
    base: float = 0.0
    roots: list[int]  # each tree's nodes run from its root to the next, parents before children
    feature: list[int]  # LEAF at a leaf
    threshold: list[float]
    left: list[int]
    right: list[int]
    value: list[float]  # at a split, the mean over its training rows, which explains a verdict

    def _check(self) -> None:
        size = len(self.feature)
        if {len(self.threshold), len(self.left), len(self.right), len(self.value)} != {size}:
            raise ValueError("the trees' lists differ in length")
        numbers = (*self.roots, *self.feature, *self.left, *self.right)
        if not self.roots or min(numbers) < LEAF or max(numbers) > max(size, self.width):
            raise ValueError("a tree refers to nodes or features that do not exist")
        roots, feature, _, left, right, _ = self.nodes
        ends = np.append(roots[1:], size)
        if roots[0] != 0 or (ends <= roots).any() or (feature >= self.width).any():
            raise ValueError("a tree refers to nodes or features that do not exist")
        splits = np.flatnonzero(feature != LEAF)
        children, parents = np.concatenate([left[splits], right[splits]]), np.tile(splits, 2)
        inside = (children > parents) & (children < np.repeat(ends, ends - roots)[parents])
        if not inside.all() or not len(np.unique(children)) == len(children) == size - len(roots):
            raise ValueError("the nodes do not form trees")

    def check_features(self, names: Sequence[str], known: Iterable[str]) -> None:
        if not len(set(names) & set(known)) == len(names) == self.width:
            raise ValueError("the features are not the trees', or are unknown")

    @cached_property
    def nodes(self) -> Nodes:
        roots, feature, left, right = (
            np.array(v, np.int32) for v in (self.roots, self.feature, self.left, self.right)
        )
        return Nodes(roots, feature, np.array(self.threshold), left, right, np.array(self.value))

    def score(self, rows: NDArray[Any]) -> Floats:
        if self._leaf_masks is None:
            return np.asarray(_sum(self.nodes, self.base, self._input(rows)))
        columns = self._input(rows, "F").T
        return np.asarray(masks.sum_by_masks(self._leaf_masks, self.base, columns))

    @cached_property
    def _leaf_masks(self) -> masks.LeafMasks | None:
        return masks.leaf_masks(*self.nodes)

    def contributions(self, rows: NDArray[Any]) -> Floats:
        """How far each feature's splits move each row's score, along the row's own paths."""
        return np.asarray(_contributions(self.nodes, self._input(rows)))

    def lowest(self, low: NDArray[Any], high: NDArray[Any]) -> Floats:
        """For each box of features, a score that no row within it falls below."""
        return np.asarray(_lowest(self.nodes, self.base, self._input(low), self._input(high)))

    def with_steps(self, feature: int, steps: Mapping[float, float]) -> Trees:
        """One more tree, which adds the step of each cut that lies below the feature."""
        root, rows, value = len(self.feature), list[tuple[Any, ...]](), 0.0
        for cut, step in sorted(steps.items()):
            at = root + len(rows)
            rows += [(feature, cut, at + 1, at + 2, value), (LEAF, 0.0, LEAF, LEAF, value)]
            value += step
        rows.append((LEAF, 0.0, LEAF, LEAF, value))
        data = self.model_dump()
        for name, column in zip(Nodes._fields[1:], zip(*rows, strict=True), strict=True):
            data[name] += column
        return Trees.model_validate(data | {"roots": [*self.roots, root]})

    @classmethod
    def from_lightgbm(cls, booster: Any) -> Trees:
        """The raw score of a `Booster` with one output and numeric splits."""
        model = booster.dump_model()
        if model["num_tree_per_iteration"] != 1:
            raise ValueError("it has more than two classes")
        scale = 1 / len(model["tree_info"]) if model.get("average_output") else 1.0
        table: list[list[Any]] = []

        def add(node: dict[str, Any]) -> int:
            at = len(table)
            if "leaf_coeff" in node:
                raise ValueError("its leaves are linear models")
            if "split_feature" not in node:
                table.append([LEAF, 0.0, LEAF, LEAF, scale * node["leaf_value"]])
                return at
            if node["decision_type"] != "<=" or node["missing_type"] == "Zero":
                raise ValueError("it has categorical splits, or treats zero as missing")
            value = scale * node["internal_value"]
            table.append([node["split_feature"], node["threshold"], LEAF, LEAF, value])
            table[at][2:4] = add(node["left_child"]), add(node["right_child"])
            return at

        roots = [add(tree["tree_structure"]) for tree in model["tree_info"]]
        names = ("feature", "threshold", "left", "right", "value")
        columns: dict[str, Any] = dict(zip(names, map(list, zip(*table, strict=True)), strict=True))
        return cls(width=model["max_feature_idx"] + 1, roots=roots, **columns)

    @classmethod
    def from_sklearn(
        cls, trees: Sequence[Any], values: Sequence[Floats], base: float = 0.0
    ) -> Trees:
        """From fitted scikit-learn trees, and for each what its nodes add to the score."""
        arrays = [tree.tree_ for tree in trees]
        roots = np.cumsum([0, *(tree.node_count for tree in arrays)])[:-1]

        def joined(name: str, shifted: bool) -> list[int]:
            parts = (
                np.where(tree.children_left < 0, LEAF, getattr(tree, name) + root * shifted)
                for tree, root in zip(arrays, roots, strict=True)
            )
            return list(np.concatenate(list(parts)).tolist())

        thresholds = np.concatenate([tree.threshold for tree in arrays])
        return cls(
            width=arrays[0].n_features,
            single=True,
            base=base,
            roots=roots.tolist(),
            feature=joined("feature", False),
            threshold=np.nan_to_num(thresholds).tolist(),
            left=joined("children_left", True),
            right=joined("children_right", True),
            value=np.concatenate(values).tolist(),
        )

    def _input(self, rows: NDArray[Any], order: Literal["C", "F"] = "C") -> Floats:
        if rows.shape[1:] != (self.width,):
            raise ValueError(f"expected {self.width} features, not {rows.shape[1:]}")
        return np.asarray(rows.astype(np.float32) if self.single else rows, np.float64, order)


# No bounds checks in these loops: `_check` and `_input` have done them once.
@njit(cache=True, nogil=True)
def _sum(nodes: Nodes, base: float, rows: Floats) -> Floats:
    roots, feature, threshold, left, right, value = nodes
    total = np.full(len(rows), base)
    for begin in range(0, len(rows), _BLOCK):
        for root in roots:
            for row in range(begin, min(begin + _BLOCK, len(rows))):
                at = root
                while feature[at] != LEAF:
                    at = left[at] if rows[row, feature[at]] <= threshold[at] else right[at]
                total[row] += value[at]
    return total


@njit(cache=True, nogil=True)
def _contributions(nodes: Nodes, rows: Floats) -> Floats:
    roots, feature, threshold, left, right, value = nodes
    moved = np.zeros(rows.shape)
    for row in range(len(rows)):
        for at in roots:
            while feature[at] != LEAF:
                below = left[at] if rows[row, feature[at]] <= threshold[at] else right[at]
                moved[row, feature[at]] += value[below] - value[at]
                at = below
    return moved


@njit(cache=True, nogil=True)
def _lowest(nodes: Nodes, base: float, low: Floats, high: Floats) -> Floats:
    """Each tree's least leaf within reach, added in the scorer's order.

    Rounded addition never falls when a term grows, so the bound holds to the last bit.
    """
    roots, feature, threshold, left, right, value = nodes
    total, pending = np.full(len(low), base), np.empty(len(feature) + 1, np.int32)
    for row in range(len(low)):
        for root in roots:
            pending[0], count, least = root, 1, np.inf
            while count:
                count -= 1
                at = pending[count]
                if feature[at] == LEAF:
                    least = min(least, value[at])
                    continue
                if low[row, feature[at]] <= threshold[at]:
                    pending[count] = left[at]
                    count += 1
                if not high[row, feature[at]] <= threshold[at]:
                    pending[count] = right[at]
                    count += 1
            total[row] += least
    return total
