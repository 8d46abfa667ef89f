"""Settings under measurement."""

from dataclasses import astuple, dataclass


@dataclass
class Tune:
    share: bool = True
    forward: bool = False
    cluster: bool = False
    regs: tuple[int, int, int] = (160, 160, 32)
    publish: int = 5
    early: bool = True
    prefetch: bool = True
    policy: int = 0

    def key(self) -> tuple[object, ...]:
        return astuple(self)


T = Tune()
