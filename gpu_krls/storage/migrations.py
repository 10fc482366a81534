"""From each earlier format to the next."""

from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Header = dict[str, Any]
Arrays = dict[str, NDArray]

_OF_LATER_METHODS = "transition", "drift", "step", "coherence", "radius"


def _calendar_from_version_1(old: Header) -> Header:
    """It counted months and working days from 1970."""
    anchor, step, unit = old["anchor"], old["step"], old["unit"]
    if old["kind"] == "integer":
        kind = "period" if old["period"] else "integer"
        return {"kind": kind, "anchor": anchor, "step": step, "period": old["period"]}
    new = {"kind": "date"} | {name: old[name] for name in ("unit", "zone", "wall_clock")}
    if old["kind"] == "fixed":
        return new | {"anchor": anchor, "step": step}
    if old["kind"] == "month":
        month = np.datetime64(anchor, "M")
        day = min(month.astype("M8[D]") + old["day"], (month + 1).astype("M8[D]")) - 1
        arguments = {"months": step, "day": old["day"]}
        new["offset"] = {"name": "DateOffset", "n": 1, "arguments": arguments}
    else:
        day = np.busday_offset(np.datetime64("1970-01-01"), anchor)
        ranges = [[d, d + 1] for d in range(7) if np.is_busday(day + d)]
        length = np.timedelta64(1, "D").astype(f"m8[{unit}]")
        new |= {"step": int(length.astype(np.int64)), "cycle": 7, "open": ranges}
    return new | {"anchor": int(day.astype(f"M8[{unit}]").astype(np.int64)) + old["time_of_day"]}


def _schema_from_version_1(header: Header) -> Header | None:
    """Only the command saved how it had read its data."""
    counts = header.get("calendar", {}).get("kind") == "integer"
    if (source := header.get("source")) is not None:
        lists = {name: [source[name]] if source[name] else [] for name in ("id", "order")}
        number = {"date_format": "number"} if counts and source["time"] else {}
        return source | lists | number | {"file": {"blank_lines": "skip"}}
    if header["class"] != "Forecaster":
        return None
    is_counted = counts and (header["calendar"]["anchor"], header["calendar"]["step"]) == (0, 1)
    return {
        "targets": list(map(str, header["names"])),
        "others": header["other_columns"],
        "time": [] if is_counted and not header["calendar"]["period"] else ["ds"],
        "date_format": "number" if counts else None,
    }


def _plain_forecaster(params: Header) -> Header:
    """A threshold that is spelled out keeps a model from adapting."""
    is_open = params["threshold"] == "auto" and params["method"] == "ald"
    threshold = 1e-2 if is_open else params["threshold"]
    return params | {"penalty": 0.0, "linear": 0.0, "recursive": False, "threshold": threshold}


def _from_version_1(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    """Its models have no penalty, linear part or weights, and its KRLS is not adaptive."""
    zeros, n_rows = np.zeros(len(arrays["size"])), arrays["samples_seen"]
    arrays = arrays | dict.fromkeys(("penalty", "linear", "total_residual"), zeros)
    is_ald = (arrays["method"] == 0).astype(float)
    arrays |= {"total_weight": n_rows * is_ald, "largest_diagonal": is_ald}
    # A tracker's energy was of all its errors, and is now of the last 700.
    later = arrays["forgetting"] * (n_rows - 1) * (arrays["method"] == 3)
    share = (1 + np.minimum(later, 699 * arrays["forgetting"])) / (1 + later.clip(0))
    share = np.where(later > 0, share, 1).repeat(arrays["offset"].shape[1])
    arrays["energy"] = arrays["energy"] * share.astype(arrays["energy"].dtype)
    unpenalised = {"penalty": 0.0, "linear": 0.0}
    header = header | {"schema": (schema := _schema_from_version_1(header))}
    no_hashes = np.empty(0, np.uint64)
    arrays |= {"cell_hashes": arrays.get("row_hashes", no_hashes), "row_hashes": no_hashes}
    if header["class"] == "Forecaster":
        assert schema is not None
        header["trained_with"] = list(map(_plain_forecaster, header["trained_with"]))
        header["params"] = _plain_forecaster(header["params"])
        arrays["loud"] = np.full(len(zeros), np.inf)
        header["calendar"] = _calendar_from_version_1(header["calendar"])
        header["other_columns"] = schema["others"]
        arrays["n_row_hashes"] = np.zeros(len(zeros), np.int64)
    if header["class"] == "KRLS":
        params = header["params"] | {"adaptive": False}
        is_warming_up = "held_X" in arrays
        arrays.setdefault("held_X", np.empty((0, arrays["scale"].shape[1])))
        count = len(arrays.setdefault("held_Y", np.empty((0, arrays["offset"].shape[1]))))
        arrays |= {"held_weights": np.ones(count), "stream_numbers": np.arange(count)}
        stream = {"n_rows": int(n_rows[0]), "is_warming_up": is_warming_up}
        header = header | {
            "params": params,
            "trained_with": params,
            "settings": params | unpenalised,
        }
        header["stream"] = stream
    return header, arrays


def _add_encoding(header: Header, arrays: Arrays) -> None:
    """Its features were the engine's inputs. The command made one of each level, after the rest."""
    schema = header["schema"] or {}
    categories, center = schema.get("categories", {}), arrays["center"][0]
    counts = [len(levels) for levels in categories.values()]
    n_numbers, n_levels = len(center) - sum(counts), sum(counts)
    levels = np.array([*chain(*categories.values()), ""], object)
    codes = (pd.util.hash_array(levels) >> np.uint64(12)).astype(float)
    mean = center + arrays["dictionary"].reshape(-1, len(center)).sum(axis=0) / max(
        arrays["size"][0], 1
    )
    encoding = {
        "feature": np.arange(n_numbers + len(counts)).repeat([1] * n_numbers + counts),
        "fill": np.r_[mean[:n_numbers], np.zeros(n_levels)],
        "is_mark": np.zeros(len(center), bool),
        "n_levels": np.repeat([0, 1], [n_numbers, n_levels]),
        "levels": codes[:-1],
        "values": np.ones(n_levels),
    }
    arrays |= {f"encoding_{name}": values for name, values in encoding.items()}
    if not categories:
        return
    numbers, one_hot = np.hsplit(arrays["held_X"], [n_numbers])
    held = np.add.reduceat(one_hot * codes[:-1], np.cumsum(counts) - counts, axis=1)
    arrays["held_X"] = np.hstack([numbers, np.where(held, held, codes[-1])])
    names = [*(name for name in schema["others"] if name not in categories), *categories]
    header |= {"schema": schema | {"others": names}, "feature_names": names}
    first = np.unique(encoding["feature"], return_index=True)[1]
    for part in "params", "trained_with", "settings":
        if isinstance(widths := header[part]["width"], list):  # A feature now has only one.
            header[part] = header[part] | {"width": np.take(widths, first).tolist()}


def _from_version_2(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    """Its forecasts were medians, and its streams judged their rows by other limits."""
    header, arrays = dict(header), dict(arrays)
    if header["class"] == "AutoForecaster":
        header["params"] = header["params"] | {"point": "median"}
        arrays["usual_uplift"] = np.zeros_like(arrays["usual_forecasts"])
    else:
        arrays["squash"], arrays["counts"] = np.zeros_like(arrays["center"]), np.empty(0)
        # Only methods that it lacks read these.
        arrays["inverse_spread"] = np.ones_like(arrays["center"])
        arrays |= dict.fromkeys(_OF_LATER_METHODS, np.ones_like(arrays["ridge"]))
    if header["class"] == "Forecaster":
        later = dict.fromkeys(_OF_LATER_METHODS, "auto")
        header["trained_with"] = [one | later for one in header["trained_with"]]
        arrays["n_calibrated"] = arrays["length"] * ~arrays["settled"]
    if header["class"] != "KRLS":
        return header, arrays
    header["settings"] = header["settings"] | {"squash": False, "focus": False}
    _add_encoding(header, arrays)
    old = header["stream"]
    header["stream"] = {
        name: old[name] for name in ("n_rows", "is_warming_up", "lightest") & old.keys()
    }
    for name in "stream_learnable", "stream_strays":
        arrays.pop(name, None)
    if old.get("patience"):  # It is adaptive. `usual` was twice as wide as its rows.
        arrays["stream_ends"] = np.array([[0.75, 0.25], [0.25, 0.75]]) @ arrays["stream_usual"]
        arrays["stream_spans"] = arrays["stream_spans"] / 2
        is_kept = ~np.isin(arrays["stream_numbers"], arrays["stream_outliers"])  # They stay out.
        for name in "stream_numbers", "held_X", "held_Y", "held_weights":
            arrays[name] = arrays[name][is_kept]
        due = (old["n_rows"] + 1) * (header["trained_with"]["calibration"] is None)
        header["stream"] |= {"n_calibrated": old["due"] // 2 or old["n_rows"], "due": due}
    return header, arrays


def _create_id_arrays(arrays: Arrays, prefix: str) -> Arrays:
    """In version 3 all ids share one encoding, and no range of their inputs is known."""
    model_count, column_count = arrays[prefix + "center"].shape
    output_count = arrays[prefix + "offset"].shape[1]
    unbounded = np.array([[-np.inf], [np.inf]])
    models = pd.Series(arrays[prefix + "held_model"])
    added = {
        "encoding_index": np.zeros(model_count, np.int64),
        "outside_counts": np.zeros((model_count, 2), np.int64),
        "input_ends": np.full((model_count, 2, column_count), unbounded),
        "inlier_range": np.full((model_count, 2, output_count + column_count), unbounded),
        "profiles": np.zeros((model_count, output_count, 67)),
        "needs_profile": np.zeros(model_count, bool),
        "held_rank": models.groupby(models).cumcount().to_numpy(np.int64),
    }
    return {prefix + name: values for name, values in added.items()}


def _from_version_3(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    """Its estimators have no `solver`. Other absent settings take the constructor's default.

    It saved no decimal marks, so those are still inferred from the cells of each call.
    """
    if schema := header.get("schema"):
        decimals = dict.fromkeys(schema.get("others", []))
        header = header | {"schema": schema | {"decimals": decimals}}
    if "ids" in header:
        for part in range(len(header["parts"])):
            arrays = arrays | _create_id_arrays(arrays, f"part{part}/")
    if header["class"] != "Forecaster":
        return header, arrays
    trained_with = [params | {"solver": "auto"} for params in header["trained_with"]]
    return header | {"trained_with": trained_with}, arrays


_STEPS = {1: _from_version_1, 2: _from_version_2, 3: _from_version_3}


def upgraded(header: Header, arrays: Arrays, version: int) -> tuple[Header, Arrays]:
    for earlier in range(int(header["version"]), version):
        header, arrays = _STEPS[earlier](header, arrays)
    return header, arrays
