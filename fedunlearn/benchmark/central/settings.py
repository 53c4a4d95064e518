"""The settings of `central`, apart from the methods' own."""

from pydantic import Field

from fedunlearn.configuration import Section
from fedunlearn.data.thesis import BENCHMARKS
from fedunlearn.settings import Location, Model, Runtime, Source


class Schedule(Section):
    epochs: int = Field(20, ge=1)
    lr: float = Field(0.1, gt=0)
    warmup: float = Field(0.15, gt=0, lt=1)
    """The share of the steps over which the rate rises. Then it falls to zero."""
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: float = Field(5e-4, ge=0)
    batch_size: int = Field(128, ge=2)
    augment: bool | None = None


class ForgetSet(Section):
    share: float = Field(0.025, gt=0, lt=1)
    least_images: int | None = Field(None, ge=1)
    records: Location | None = None
    """A file of ids. Without it, the forget set is drawn."""


class WeightFiles(Section):
    """Files of weights that take the place of the two trainings."""

    original: Location | None = None
    retrained: Location | None = None


class Central(Source):
    seed: int = Field(0, ge=0)
    model: Model = Model()
    training: Schedule = Schedule()
    forget: ForgetSet = ForgetSet()
    weights: WeightFiles = WeightFiles()
    runtime: Runtime = Runtime()

    @property
    def augment(self) -> bool:
        benchmark = BENCHMARKS.get(self.dataset.lower())
        usual = bool(benchmark and benchmark.augment)
        return usual if self.training.augment is None else self.training.augment

    @property
    def least_images(self) -> int:
        benchmark = BENCHMARKS.get(self.dataset.lower())
        return self.forget.least_images or (benchmark.least_images if benchmark else 1)
