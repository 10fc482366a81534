"""What a finished sweep has to tell: its ranking, its rivals, and reasons for doubt."""

import json
import numbers
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from gpu_krls.engines.cuda.runtime import open_gpu
from gpu_krls.engines.interface import Floats
from gpu_krls.engines.kinds import METHODS
from gpu_krls.models.estimators import Forecaster
from gpu_krls.models.tables.dataset import get_target_names
from gpu_krls.selection.classification import Classification
from gpu_krls.selection.sweep import SweepCV
from gpu_krls.selection.verification import Verification
from gpu_krls.text import counted, number_text, quoted_list
from gpu_krls.training.setting_table import SETTINGS, is_auto
from gpu_krls.training.settings import DEFAULT_MAX_DICTIONARY

_MOST_LISTED = 16
# By a search, which does not show them.
_LEARNED = ("adaptive", "threshold", "ridge", "linear", "max_dictionary", "target_settings")


def setting_text(value: Any) -> str:
    """As on the command line."""
    if isinstance(value, tuple | list | np.ndarray):
        return "+".join(map(setting_text, value))
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def shown_settings(search: SweepCV) -> list[dict[str, Any]]:
    """Each candidate's settings, of which a search shows few, and only the least width."""
    grid, prefix = search.cv_results_["params"], search.scores_.problem.swept.prefix
    if not search.is_search:
        return grid
    shown = ({name.removeprefix(prefix): value for name, value in one.items()} for one in grid)
    return [
        {
            name: min(value) if name == "width" else value
            for name, value in one.items()
            if name not in _LEARNED
        }
        for one in shown
    ]


def relevance(search: SweepCV) -> dict[str, float]:
    """The winner's features from the one that counts most, by spread over width, from 1 down."""
    problem = search.scores_.problem
    if (found := problem.relevance(search.best_index_)) is None:
        return {}
    names = range(len(found)) if problem.feature_names is None else problem.feature_names
    pairs = zip(map(str, names), (found / (found.max() or 1)).tolist(), strict=True)
    return dict(sorted(pairs, key=lambda pair: -pair[1]))


def spread(search: SweepCV) -> Floats:
    return search.scores_.spread() if _is_table_regression(search) else np.empty(0)


def _is_table_regression(search: SweepCV) -> bool:
    return not isinstance(search.estimator, Forecaster) and search.scores_.problem.classes is None


@dataclass(frozen=True)
class Summary:
    search: SweepCV
    baselines: dict[str, float]
    by_target: dict[str, dict[str, float]]  # of several targets: the RMSE of KRLS and each baseline
    verification: Verification | None
    remarks: list[str]
    classification: Classification | None = None

    @property
    def order(self) -> list[int]:
        ranks = self.search.cv_results_[f"rank_test_{self.search.scores_.deciding}"]
        return np.argsort(ranks, kind="stable").tolist()

    @property
    def scope(self) -> str:
        search = self.search
        devices = [
            f"{name} ({open_gpu(name).name})" if name.startswith("cuda") else name
            for name in search.device_.split(", ")
        ]
        scope = f"{counted(len(self.order), 'setting')} × {counted(search.n_splits_, 'split')}"
        scope += f" on {', '.join(devices)}."
        if len(search.scores_.problem.names) > 1:
            scope += f" {search.scores_.problem.unit_in_words}"
        scores = search.scores_
        if len(scores.outputs) > 1 and scores.scoring.get_builtin_name(scores.deciding) == "r2":
            scope += " They are ranked by the targets' mean R², so that units decide nothing."
        return scope

    @property
    def metric_title(self) -> str | None:
        """The name of the deciding score, unless the RMSE shows the ranking as well."""
        scores = self.search.scores_
        metric = scores.scoring.get_builtin_name(scores.deciding) or scores.deciding
        if scores.is_weighted:
            return f"weighted {metric}"
        return None if metric == "neg_mean_squared_error" else metric

    def ranking(self, count: int) -> tuple[list[str], list[list[str]]]:
        """A header, and a row for each of the best settings."""
        results, grid = self.search.cv_results_, shown_settings(self.search)
        names = list(dict.fromkeys(name for params in grid for name in params))
        means = results[f"mean_test_{self.search.scores_.deciding}"]
        titles = [self.metric_title] if self.metric_title else []
        rows = [
            [
                str(rank),
                *(setting_text(grid[row].get(name, "")) for name in names),
                *(number_text(means[row], 6) for _ in titles),
                number_text(results["rmse"][row], 6),
                str(results["dictionary_size"][row]),
                str(results["status"][row]),
            ]
            for rank, row in enumerate(self.order[:count], 1)
        ]
        names = [
            "least width" if name == "width" and self.search.is_search else name for name in names
        ]
        return ["rank", *names, *titles, "RMSE", "dictionary", "status"], rows

    def lines(self) -> list[str]:
        search = self.search
        errors = {"KRLS": search.best_rmse_} | self.baselines
        lines = [f"RMSE on the same splits: {_list_errors(errors)}."]
        if self.classification is not None:
            lines = self.classification.describe()
        if 0 < len(self.by_target) <= _MOST_LISTED:  # A pooled error would show only the largest.
            lines = [
                f"RMSE of {name!r} on the same splits: {_list_errors(errors)}."
                for name, errors in self.by_target.items()
            ]
        by_step = search.cv_results_["rmse_by_output"][search.best_index_]
        if isinstance(search.estimator, Forecaster) and len(by_step) > 1:
            listed = "; ".join(number_text(error, 4) for error in by_step)
            lines.append(f"RMSE by step or output: {listed}.")
        if len(ratios := spread(search)) > 2:
            least, median, most = (number_text(one) for one in np.quantile(ratios, [0, 0.5, 1]))
            lines.append(
                f"RMSE over the targets' deviation, by id or target: from {least} to {most}, with "
                f"a median of {median}."
            )
        if len(used := [*relevance(self.search).items()]) > 1:
            shares = ", ".join(f"{name} {share:.2f}" for name, share in used[:10])
            lines.append(f"How much the features count, by their widths: {shares}.")
        return [*lines, self.verdict, *self.remarks]

    @property
    def verdict(self) -> str:
        problem, check = self.search.scores_.problem, self.verification
        whose = f" for {problem.names[problem.scored[0]]!r}" if self.search.per_series else ""
        return f"The best setting{whose} {check or 'was not checked against the reference'}."

    def as_dict(self) -> dict[str, Any]:
        search, results = self.search, self.search.cv_results_
        columns = "params", "rmse", "rmse_by_output", "dictionary_size", "status"
        check = self.verification
        by_series = getattr(search, "series_params_", None)
        means = results[f"mean_test_{search.scores_.deciding}"]
        return {
            "device": search.device_,
            "splits": search.n_splits_,
            "best_params": search.best_params_,
            "scoring": search.scores_.scoring.get_builtin_name(search.scores_.deciding),
            "best_score": search.best_score_,
            "best_rmse": search.best_rmse_,
            "series_params": by_series and {_join_id(name): by_series[name] for name in by_series},
            "target_params": getattr(search, "target_params_", None),
            "baselines": self.baselines,
            "rmse_by_target": self.by_target or None,
            "verification": None if check is None else asdict(check) | {"agrees": check.agrees},
            "classification": self.classification and self.classification.as_dict(),
            "remarks": self.remarks,
            "results": [
                {name: results[name][row] for name in columns} | {"score": means[row]}
                for row in self.order
            ],
        }


def _list_errors(errors: dict[str, float]) -> str:
    return ", ".join(f"{name} {number_text(error, 6)}" for name, error in errors.items())


def _compare_targets(search: SweepCV, baselines: dict[str, Floats]) -> dict[str, dict[str, float]]:
    """Return the RMSE of each winner and of the baselines, if there are several targets."""
    scores = search.scores_
    if not _is_table_regression(search) or scores.problem.n_outputs == 1:
        return {}
    errors = {"KRLS": search.cv_results_["rmse_by_output"][search.best_index_]} | baselines
    if scores.ranks_outputs:
        errors["KRLS"] = scores.rmse_by_output(scores.least_squared)[0]
    names = get_target_names(scores.problem.data[1])
    if len(set(names)) < scores.problem.n_outputs:
        names = [f"target {output}" for output in range(scores.problem.n_outputs)]
    return {
        names[output]: {method: float(values[output]) for method, values in errors.items()}
        for output in scores.outputs
    }


def _find_winning_baseline(errors: dict[str, float]) -> str | None:
    rival = min((method for method in errors if method != "KRLS"), key=errors.__getitem__)
    return None if errors["KRLS"] < errors[rival] else rival


def _edges(search: SweepCV) -> list[str]:
    edges = []
    for name in (name for name, setting in SETTINGS.items() if setting.is_ordered):
        key = search.scores_.problem.swept.prefix + name
        best = search.best_params_.get(key)
        tried = {
            value
            for params in search.cv_results_["params"]
            if isinstance(value := params.get(key), numbers.Real)
        }
        at_limit = isinstance(best, numbers.Real) and best == SETTINGS[name].limit
        if (
            isinstance(best, numbers.Real)
            and len(tried) > 1
            and not at_limit
            and best in (min(tried), max(tried))
        ):
            end = "smallest" if best == min(tried) else "largest"
            edges.append(f"{name} {setting_text(best)} is the {end} tried")
    return edges


def _limits_met(search: SweepCV) -> list[str]:
    remarks = []
    if edges := _edges(search):
        remarks.append(f"The winner lies on the grid's edge: {', '.join(edges)}.")
    settings = search.scores_.problem.settings[search.best_index_]
    limit = DEFAULT_MAX_DICTIONARY if is_auto(limit := settings["max_dictionary"]) else limit
    size = search.cv_results_["dictionary_size"][search.best_index_]
    if not METHODS[settings["method"]].has_budget and size >= limit:
        remarks.append(
            f"The winner's dictionary is full at {limit:,}: a larger limit may do better."
        )
    return remarks


def summarise(search: SweepCV, season: int | None = None, verify: bool = True) -> Summary:
    by_output = search.baselines(season, by_output=True)
    outputs = search.scores_.outputs
    baselines = {name: float(np.sqrt(np.mean(e[outputs] ** 2))) for name, e in by_output.items()}
    by_target = _compare_targets(search, by_output)
    reason = "its RMSE is no higher than that of the best setting."
    winners = {name: _find_winning_baseline(errors) for name, errors in by_target.items()}
    remarks = []
    for rival in baselines:
        if names := [name for name, winner in winners.items() if winner == rival]:
            remarks.append(f"The {rival} baseline wins for {quoted_list(names)}: {reason}")
    classification = None
    if search.scores_.problem.classes is not None:
        classification = Classification.from_search(search)
        figures = classification.as_dict()
        if figures["log_loss"] >= figures["baseline_log_loss"]:
            remarks.append("The classes' frequencies win: their log loss is no higher.")
    elif not by_target and (
        winner := _find_winning_baseline({"KRLS": search.best_rmse_} | baselines)
    ):
        remarks.append(f"The {winner} baseline wins: {reason}")
    if not search.is_search:  # A search has no edges, and enlarges its winner.
        remarks += _limits_met(search)
    elif count := getattr(getattr(search, "best_estimator_", None), "local_models_", 0):
        remarks.append(
            f"The final model adds {counted(count, 'partition')} of local models, which these "
            "scores do not include."
        )
    verification = search.verify() if verify else None
    return Summary(search, baselines, by_target, verification, remarks, classification)


def _join_id(name: Any) -> Any:
    """JSON's keys cannot be the tuples that several id columns make."""
    return json.dumps(name, ensure_ascii=False) if isinstance(name, tuple) else name
