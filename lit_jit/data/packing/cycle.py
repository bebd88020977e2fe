"""The epochs of a mix, which hold different examples but must be equally long for Lightning."""

from dataclasses import dataclass

import numpy as np

from lit_jit.data.packing.rows import Rows
from lit_jit.data.packing.schedule import Schedule, Step


@dataclass
class Cycle:
    schedules: list[Schedule]  # one, unless a source's share leaves some of it for later epochs

    @staticmethod
    def of(schedules: list[Schedule], sizes: np.ndarray) -> "Cycle":
        most = max(len(schedule.classes) for schedule in schedules)
        return Cycle([_in_more_rows(schedule, most, sizes) for schedule in schedules])

    def steps(self, epoch: int, *, batch_size: int, rank: int, ranks: int, shuffle: bool, seed: int) -> list[Step]:
        in_cycle = epoch % len(self.schedules)
        schedule = self.schedules[in_cycle]
        steps = schedule.steps(epoch, batch_size=batch_size, rank=rank, ranks=ranks, shuffle=shuffle, seed=seed)
        most = max(other.step_count(batch_size, ranks) for other in self.schedules)
        steps += [Step([], seed)] * (most - len(steps))  # where classes of lengths end on other short batches
        return [Step(step.rows, step.seed, in_cycle) for step in steps]


def _in_more_rows(schedule: Schedule, count: int, sizes: np.ndarray) -> Schedule:
    """Halves the rows with the most examples. The halves' lengths are upper bounds."""
    members = list(schedule.rows.members)
    lengths = list(schedule.rows.lengths)
    classes = schedule.classes.tolist()
    while len(members) < count:  # it ends, since all epochs have equally many examples
        fullest = sorted(range(len(members)), key=lambda row: -len(members[row]))[: count - len(members)]
        for row in (row for row in fullest if len(members[row]) > 1):
            middle = len(members[row]) // 2
            members.append(members[row][middle:])
            members[row] = members[row][:middle]
            lengths.append(min(lengths[row], int(sizes[members[-1]].sum())))
            lengths[row] = min(lengths[row], int(sizes[members[row]].sum()))
            classes.append(classes[row])
    return Schedule(Rows(members, lengths), np.array(classes), schedule.groups_by_length)
