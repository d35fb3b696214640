"""batching: how a step's examples are grouped into micro-batches, and whether those are padded or packed."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any, NamedTuple, Self

from sweeper.config import Count
from sweeper.errors import Unsupported
from sweeper.options import budget as splitting
from sweeper.options.attention import VARLEN_KERNELS
from sweeper.options.base import Change, Context, Depth, Destination, Export, Option, Target


class LayoutKind(StrEnum):
    padded = auto()
    packed = auto()
    fixed = auto()  # `size` examples per batch, with a mask: what other trainers' arguments can express


class FixedBatch(NamedTuple):
    size: int
    accumulation: int
    most_tokens: float  # in the batch that holds the longest example


@dataclass
class Batching(Option):
    named_by = "layout"
    export_covers = ("layout", "size")
    depth = Depth.step

    layout: LayoutKind = LayoutKind.padded
    size: Count = 8  # for `fixed`

    def resolve(self, context: Context) -> Self:
        has_no_budget = context.setup.trainer.active and self.layout is LayoutKind.padded
        return replace(self, layout=LayoutKind.fixed) if has_no_budget else self

    def require_support(self, context: Context) -> None:
        if self.layout is LayoutKind.packed:
            context.require_causal_lm("packing")
            context.require_own_loop("packing")
            if not context.model.reads_tokens:
                raise Unsupported("packing is for a transformers model that reads token ids")

    def install(self, target: Target, change: Change) -> None:
        if not (target.causal_lm or self.layout is LayoutKind.packed):
            return
        from sweeper.models import encoders, independence, recurrent, structure, vision

        packed = self.layout is LayoutKind.packed
        if packed and recurrent.has_gated_delta(target.model):
            recurrent.respect_bounds(target.model)
            change.proofs.append("batching: linear attention restarts its state at each example")
        if packed and structure.has_other_towers(target.model):
            vision.accept_per_token_inputs(structure.backbone(target.model))
        if packed:
            encoders.count_positions_as_its_own(structure.backbone(target.model))
        require = independence.require_packable if packed else independence.require_causal
        with target.autocast():
            require(target.model, target.device, target.keywords)
            if self.layout is LayoutKind.fixed or (target.setup.user_code and not packed):  # these batches carry a mask
                independence.require_right_padding(target.model, target.device, target.keywords)

    def tokens(self, batch: list[Any]) -> int:
        """The tokens that are computed for a micro-batch, padding included."""
        return sum(map(len, batch)) if self.layout is LayoutKind.packed else splitting.padded_tokens(batch)

    def split(
        self, step: list[Any], budget: int, busy_tokens: int, fill: bool, rope_switch: int | None = None
    ) -> list[list[Any]]:
        """A step's micro-batches: the fastest split, or with `fill`, the fullest.

        Examples longer than `rope_switch` are batched apart from the others.
        """
        if rope_switch:
            sides = [[example for example in step if (len(example) > rope_switch) is long] for long in (True, False)]
            return [batch for side in sides if side for batch in self.split(side, budget, busy_tokens, fill)]
        if self.layout is LayoutKind.fixed:
            return splitting.split_fixed(step, self.size)
        if fill:
            return splitting.split_full(step, budget, self.tokens)
        if self.layout is LayoutKind.packed:
            return splitting.split_packed(step, budget)
        return splitting.split_padded(step, budget, busy_tokens)

    def copies_to_fill(self, examples: list[Any], budget: int) -> float:
        """How many copies of these examples fill a micro-batch."""
        return self.size / len(examples) if self.layout is LayoutKind.fixed else budget / self.tokens(examples)

    def heaviest(self, lengths: list[Any], budget: int, threshold: int | None) -> list[list[Any]]:
        """The micro-batches that need most memory: under the budget, and under checkpointing's `threshold`."""
        if self.layout is LayoutKind.fixed:  # whatever joins the longest example is padded to its length
            return [[lengths[-1], *[lengths[len(lengths) // 2]] * (self.size - 1)]]
        heaviest = splitting.heaviest_packed if self.layout is LayoutKind.packed else splitting.heaviest_padded
        batches = heaviest(lengths, budget)
        if threshold:
            batches += heaviest([example for example in lengths if len(example) <= threshold], min(budget, threshold))
        return list(map(list, dict.fromkeys(map(tuple, batches))))

    def export(self, to: Destination) -> Export:
        size, accumulation, _ = self.nearest_batch(to)
        packed = self._stays_packed(to)
        size_key = "micro_batch_size" if to.trainer == "axolotl" else "per_device_train_batch_size"
        export = Export({size_key: size, "gradient_accumulation_steps": accumulation})
        # Their `packing` would change which examples make a step. Their default lengths are 512 to 2,048 tokens.
        longest = to.lengths.longest
        others: dict[str, dict[str, Any]] = {
            "trl": {"padding_free": packed, "packing": False, "max_length": None if packed else longest},
            "axolotl": {"batch_flattening": packed, "sample_packing": False, "pad_to_sequence_len": False}
            | {"sequence_len": longest, "excess_length_strategy": "truncate"},
            "llamafactory": {"packing": False, "neat_packing": False, "cutoff_len": longest},
        }
        export.settings |= others.get(to.trainer, {})
        grouped = size > 1 and not packed
        if to.trainer in ("trainer", "trl"):
            export.settings["train_sampling_strategy"] = "group_by_length" if grouped else "random"
            remark = "group_by_length keeps padding low, as the sweep did, but changes what makes up a step."
        else:
            remark = "The sweep batched examples of like length together. Random batches hold more padding."
        export.remarks += [remark] * grouped
        if to.trainer == "trainer" or (to.trainer == "trl" and packed):
            export.remarks.append(f"Truncate your examples to {longest:,} tokens, the longest that was measured.")
        if self.layout is LayoutKind.packed and not packed:
            export.gap = "It cannot pack a step's own examples, so batches are padded."
        return export

    def nearest_batch(self, to: Destination) -> FixedBatch:
        """The largest fixed batch in which the longest example keeps to the budget."""
        setup = to.setup
        lengths = to.lengths
        per_step = max(1, round((to.workload.step_tokens or 0) / lengths.mean / setup.parallel.processes))
        beside_longest = lengths.mean if self._stays_packed(to) else lengths.longest
        fitting = 1 + int(max(0, setup.budget_tokens - lengths.longest) / beside_longest)
        size = min(per_step, self.size if self.layout is LayoutKind.fixed else fitting)
        return FixedBatch(size, max(1, round(per_step / size)), lengths.longest + (size - 1) * beside_longest)

    def _stays_packed(self, to: Destination) -> bool:
        can_pack = to.trainer == "trl" or (to.trainer == "axolotl" and to.setup.attention.backend in VARLEN_KERNELS)
        return self.layout is LayoutKind.packed and can_pack
