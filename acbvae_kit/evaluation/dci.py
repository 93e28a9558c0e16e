"""Disentanglement, completeness and informativeness (DCI; Eastwood and Williams, 2018): the paper's Table 1."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

TREE_DEPTHS = (2, 4, 6, 9, 12, 16)  # the candidates for max_depth


def compute_dci_scores(importance: np.ndarray) -> tuple[float, float]:
    """Return disentanglement and completeness, given R[i, j], the importance of latent i for factor j."""

    def score_rows(matrix: np.ndarray) -> np.ndarray:
        """Return 1 − the entropy of each normalized row: 1 if it has one nonzero entry, 0 if it is uniform."""
        p = (matrix + 1e-12) / (matrix + 1e-12).sum(1, keepdims=True)
        return 1 + (p * np.log(p)).sum(1) / np.log(max(p.shape[1], 2))

    latent_weights = importance.sum(1) / max(importance.sum(), 1e-12)
    return float(latent_weights @ score_rows(importance)), float(score_rows(importance.T).mean())


def truncate_tree(estimator: Any, mu: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a tree's predictions and feature importances when it is cut off at each of `TREE_DEPTHS`.

    Trees grow greedily, so the top of a deep tree is a shallow tree, and one fit serves every depth.
    """
    tree, paths, depths = estimator.tree_, estimator.decision_path(mu), np.array(TREE_DEPTHS)[:, None]
    nodes = paths.indices[np.minimum(paths.indptr[:-1] + depths, paths.indptr[1:] - 1)]  # (depths, rows)
    impurity = tree.weighted_n_node_samples * tree.impurity
    decrease = (impurity - impurity[tree.children_left] - impurity[tree.children_right]).clip(min=0)
    is_split = (tree.children_left >= 0) & (tree.compute_node_depths() <= depths)  # the root has depth 1
    importance = np.array([np.bincount(tree.feature[mask], decrease[mask], mu.shape[1]) for mask in is_split])
    return tree.value[nodes, 0, 0], importance / np.maximum(importance.sum(1, keepdims=True), 1e-300)


def compute_correlation(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the Pearson correlation of each column of `x` with each column of `y`; 0 for a constant one."""
    x, y = ((v - v.mean(0, dtype=float)) / np.maximum(v.std(0, dtype=float), 1e-12) for v in (x, y))
    return x.T @ y / len(x)


def compute_dci(mu: np.ndarray, factors: np.ndarray) -> dict[str, Any]:
    """Regress each true factor on μ with a random forest, and score the feature importances.

    Rows are split in order, so keep an episode's rows together. Never pass z + a_map: it leaks the action.
    """
    from sklearn.ensemble import RandomForestRegressor  # slow to import, and only needed here

    train, validation, test = np.split(np.arange(len(mu)), [int(0.6 * len(mu)), int(0.8 * len(mu))])

    def fit_factor(factor: np.ndarray) -> tuple[np.ndarray, float]:
        forest = RandomForestRegressor(10, max_depth=max(TREE_DEPTHS), random_state=0).fit(mu[train], factor[train])
        trees = [truncate_tree(estimator, mu) for estimator in forest]
        predictions, importances = (np.mean(values, axis=0) for values in zip(*trees, strict=True))
        errors = np.square(predictions - factor)  # (depths, rows)
        best = errors[:, validation].mean(1).argmin()
        return importances[best], np.sqrt(errors[best, test].mean()) / max(factor.std(), 1e-12)

    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        importance, errors = map(np.array, zip(*executor.map(fit_factor, factors.T), strict=True))
    return dict(zip(("disentanglement", "completeness"), compute_dci_scores(importance.T), strict=True)) | {
        "informativeness": errors,  # per factor: 0 is perfect, 1 is no better than predicting the mean
        "importance": importance.T,  # (n, factors)
        "correlation": compute_correlation(mu, factors),  # (n, factors)
    }
