"""The input of a norm, before it is computed: a kernel does these sums as it reads."""

from dataclasses import dataclass

from torch.utils import _pytree as pytree

from scm.tangent import pair
from scm.tangent.pair import Pair


@dataclass
class Merge:
    """concat((x + branch + shift) gain, skip), for `x` of N x C x H x W and `shift` of C or N x C.

    An `x` of half the branch's height and width is upsampled first.
    """

    x: Pair
    branch: Pair | None = None
    shift: Pair | None = None
    gain: float = 1.0
    skip: Pair | None = None

    def beside(self, skip: Pair) -> "Merge":
        return Merge(self.x, self.branch, self.shift, self.gain, skip)

    def sides(self) -> tuple[int, int]:
        _, _, height, width = (self.x if self.branch is None else self.branch).value.shape
        return height, width

    def settled(self) -> Pair:
        x = self.x if self.x.value.shape[2] == self.sides()[0] else pair.upsample(self.x)
        if self.branch is not None:
            x = x + self.branch
        if self.shift is not None:
            shape = x.value.shape
            x = x + self.shift.to(x.value.dtype)[..., None, None]
            x = x.map(lambda part: part.expand(shape))  # the tangent may be the shift's alone
        if self.gain != 1:
            x = x * self.gain
        return x if self.skip is None else pair.concat([x, self.skip])


pytree.register_dataclass(Merge)
