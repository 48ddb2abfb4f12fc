"""Each family's canonical hyper-parameters and tensors. Knows no file."""

from ckptflow.families.base import Hyper, Opaque
from ckptflow.families.gpt2 import Gpt2
from ckptflow.families.gptj import GptJ
from ckptflow.families.llama import Llama

AnyHyper = Gpt2 | GptJ | Llama | Opaque

__all__ = ["AnyHyper", "Gpt2", "GptJ", "Hyper", "Llama", "Opaque"]
