"""gpu-krls example"""

from argparse import Namespace

from gpu_krls.cli.messages import plain
from gpu_krls.datasets.samples import write_samples
from gpu_krls.text import counted


def run(args: Namespace) -> None:
    for sample in write_samples(args.folder):
        done = f"Wrote {sample.path}" if sample.is_new else f"{sample.path} is already there"
        print(plain(f"{done}: {sample.about}, {counted(sample.n_rows, 'row')}."))
