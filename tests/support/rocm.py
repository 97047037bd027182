"""AMD's platform with no card: kernels run in the interpreter, or are only compiled."""

from support.gpu import Interpreted
from vllm_kernels_rocm.platform import RocmPlatform
from vllm_kernels_rocm.tuning import tuning_for


def rocm_platform(name, sms=2):
    class Absent(Interpreted, RocmPlatform):
        tuning = tuning_for(name, sms)

        @classmethod
        def architecture(cls):
            return name

    return Absent
