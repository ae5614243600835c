"""`plan --measure`: a trained model is run at other inputs, and chosen for by its measured mAP."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from anchorkit.evaluation import Run, margin, measure, read_truth
from anchorkit.inference.predictors import Predictor, open_predictor
from anchorkit.inference.tiling import Tiled
from anchorkit.planning import selection
from anchorkit.planning.advice import change_words, cost_words, variant_words
from anchorkit.planning.variants import Variant, Variants

_MAX_IMAGES = 500
# Below this at every input, the model is untrained or is not for this dataset.
_MIN_MAP = 0.01
_COST_STEPS = (0.25, 0.5, 0.75, 2.0)
_READING = "split", "classes", "format", "image_size"


class Measurement:
    """The model of `variants` on the validation images, at the variants that it can run as it is.

    Attributes:
        runs: For each of those variants. The present one is always among them.
    """

    def __init__(
        self,
        variants: Variants,
        shown: Iterable[Variant],
        budget: float,
        data: Any,
        options: Mapping[str, Any],
    ) -> None:
        self.variants, self.budget, self.present = variants, budget, variants.present
        self.model = open_predictor(
            variants.config.path, resize=options.get("resize"), names=options["names"]
        )
        self.truth = read_truth(data, **{name: options.get(name) for name in _READING})
        sized = filter(self._can_run, [self.present, *variants.of_input(self.present.strides)])
        whole = selection.front(each for each in sized if not each.tiling)
        tried = [selection.nearest_in_cost(whole, step * min(budget, 1)) for step in _COST_STEPS]
        tried += filter(self._can_run, [*shown, *selection.useful_tiles(variants, budget)])
        tried = selection.by_cost([self.present, *(each for each in tried if each.cost <= budget)])
        models, progress = list(map(self._predictor, tried)), options.get("progress")
        # Threads are quicker, but spoil the times.
        in_threads = not self.model.is_dynamic
        runs = measure(
            self.truth, models, max_images=_MAX_IMAGES, in_threads=in_threads, progress=progress
        )
        self.runs: dict[Variant, Run] = dict(zip(tried, runs, strict=True))

    def recommended(self) -> Variant | None:
        """By the rule of the estimate, where a gain is clear if its 95% interval is above 0."""
        if self._finds_nothing and self.present.cost <= self.budget:
            return self.present
        scored = {x: replace(x, kept=max(run.map, 1e-9), doubt=0) for x, run in self.runs.items()}
        return selection.choice(
            [each for each in scored.values() if each.cost <= self.budget],
            scored[self.present],
            self.budget,
            # What the limits cost this model is in its mAP already.
            is_accepted=lambda _: True,
            is_clear_gain=lambda new, old: self._gain(new, old)[0] > 0,
        )

    def reason(self, chosen: Variant) -> str:
        now, then = (f"{100 * self.runs[each].map:.1f}" for each in (self.present, chosen))
        if self._finds_nothing:
            return "The model finds almost nothing at any input. `eval` says why it misses."
        if chosen == self.present:
            return f"Keep the input. It measures {now} mAP, and no other is clearly worth its cost."
        low, high = (f"{100 * end:+.1f}" for end in self._gain(chosen, self.present))
        return (
            f"Run the model as it is with {variant_words(chosen, self.variants)}. It measures "
            f"{then} mAP against {now} today (a change of {low} to {high}), at "
            f"{cost_words(chosen.cost)}."
        )

    def figures(self, variant: Variant) -> dict[str, Any]:
        """Under the names of `PlanOption`. A fixed export takes the same time for any input."""
        run = self.runs[variant]
        seconds = run.seconds_per_image if self.model.is_dynamic else None
        return {"map": run.map, "map_margin": margin(run.errors), "seconds_per_image": seconds}

    def notes(self, estimated: Variant) -> Iterator[str]:
        """`estimated` is the choice for a model that is trained again."""
        if estimated.kept > self.present.kept * 1.005:
            yield (
                f"Not measured: training again with {variant_words(estimated, self.variants)}. "
                f"{change_words(estimated, self.variants)}"
            )
        if not self.model.is_dynamic:
            yield "To measure times and larger inputs too, export the model with dynamic axes."
        which = "the validation images" if self.truth.held_out else "the images"
        yield f"The mAP is that of {self.runs[self.present].n_images:,} of {which}."
        if self.truth.held_out is False:
            yield "The dataset trains on these images, which favours the present input."

    @property
    def _finds_nothing(self) -> bool:
        return max(run.map for run in self.runs.values()) < _MIN_MAP

    def _gain(self, new: Variant, old: Variant) -> tuple[float, float]:
        """The 95% interval of the difference in mAP."""
        a, b = self.runs[new], self.runs[old]
        error = margin(a.errors - b.errors)
        return a.map - b.map - error, a.map - b.map + error

    def _can_run(self, variant: Variant) -> bool:
        """A fixed export runs a smaller input by shrinking the image inside its own."""
        (w, h), (own_w, own_h) = variant.input_wh, self.model.input_wh or variant.input_wh
        fits = self.model.is_dynamic or (w <= own_w and h <= own_h)
        return fits and variant.strides == self.present.strides

    def _predictor(self, variant: Variant) -> Predictor:
        model = self.model.at_size(variant.input_wh)
        return Tiled(model, variant.tiling) if variant.tiling else model
