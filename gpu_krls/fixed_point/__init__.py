"""How many bits a linear SVM, or a trained KRLS model, needs.

Start with `study_svm` for a table with two classes, or with `KernelProduct` for a KRLS model.

The SVM analysis follows the slides of Sakr, Patil, Zhang, Kim and Shanbhag, "Minimum Precision
Requirements for the SVM-SGD Learning Algorithm" (ICASSP 2017).
"""

from gpu_krls.fixed_point.arithmetic import Bits
from gpu_krls.fixed_point.bounds import LinearModel, training_bound
from gpu_krls.fixed_point.cost import Cost, svm_cost
from gpu_krls.fixed_point.krls import KernelProduct, QuantisedKRLS
from gpu_krls.fixed_point.study import SvmStudy, study_svm
from gpu_krls.fixed_point.svm import SVMSGD
from gpu_krls.fixed_point.sweep import Design, train_designs

__all__ = [
    "SVMSGD",
    "Bits",
    "Cost",
    "Design",
    "KernelProduct",
    "LinearModel",
    "QuantisedKRLS",
    "SvmStudy",
    "study_svm",
    "svm_cost",
    "train_designs",
    "training_bound",
]
