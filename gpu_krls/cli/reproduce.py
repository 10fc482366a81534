"""gpu-krls reproduce"""

import itertools
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from gpu_krls.atomic import replacing
from gpu_krls.cli.display import as_json, print_table, progress_shown
from gpu_krls.cli.messages import note, say
from gpu_krls.engines.choice import choose_device
from gpu_krls.paper import experiments
from gpu_krls.paper.cases import CASES, Case
from gpu_krls.paper.comparison import HEADER, as_text, compare
from gpu_krls.paper.report import reproduction_page

_STEPS = 8  # two sweeps, five learning curves and the map


def _reproduce(case: Case, data: Any, device: str) -> experiments.Result:
    with progress_shown(case.title) as progress:
        steps = itertools.count(1)

        def tick() -> None:
            progress(next(steps) / _STEPS)

        result: experiments.Result = {
            "cross_validation": experiments.cross_validation(case, data, device, tick),
            "learning_curves": experiments.learning_curves(case, case.rows(data), device, tick),
            "stability": experiments.stability(case, data, device),
        }
    return result | {"comparison": compare(case, result)}


def run(args: Namespace) -> None:
    choose_device(args.device)
    if args.data is not None and not Path(args.data).is_dir():
        raise ValueError(f"--data must be a folder, and {args.data} is not one")
    cases = {name: CASES[name] for name in ([args.case] if args.case else CASES)}
    if args.quick:
        cases = {name: experiments.shortened(case) for name, case in cases.items()}
    data, skipped, results = {}, {}, {}
    for name, case in cases.items():
        try:
            data[name] = case.load(args.data)
        except FileNotFoundError as error:
            skipped[name] = str(error)
            note(f"{case.title} is skipped: {error}")
    if not data:
        raise ValueError("there is no case left to run")

    folder = Path(args.out)
    folder.mkdir(parents=True, exist_ok=True)
    for name in data:
        results[name] = _reproduce(cases[name], data[name], args.device)
        print(f"\n{cases[name].title}")
        print_table(HEADER, as_text(results[name]["comparison"]), sys.stdout)
        # After every case, so that a run that is stopped keeps what it has.
        with replacing(folder / "results.json") as file:
            file.write(
                as_json({"quick": args.quick, "skipped": skipped, "cases": results}).encode()
            )
        reproduction_page(results, skipped, args.quick).save(folder / "report.html")
    say(f"Wrote {folder / 'report.html'} and {folder / 'results.json'}")
