"""Which of the processes that share a GPU may use it, and when."""

from enum import Enum, auto


class Permit(Enum):
    """What a case's process asks for before it uses the GPU."""

    STEP = auto()  # to run a first step beside a few others
    LARGE_STEP = auto()  # to run a first step that ran out of memory beside others
    AUTOTUNING = auto()  # to time one of the kernels that Inductor chooses between
    TURN = auto()  # to be checked and timed while all other processes are idle


class Scheduler:
    """Grants permits to numbered processes. It only keeps the books, and never blocks."""

    def __init__(self, processes: int, steps_at_once: int) -> None:
        self._steps_at_once = steps_at_once
        self._held: dict[int, set[Permit]] = {number: set() for number in range(processes)}
        self._waiting: dict[int, Permit] = {}  # in the order of asking

    def ask(self, number: int, permit: Permit) -> None:
        self._waiting[number] = permit

    def release(self, number: int, permit: Permit) -> None:
        self._held[number].remove(permit)

    def finish(self, number: int) -> None:
        """Forget a process that has reported or died, with all that it held."""
        del self._held[number]
        self._waiting.pop(number, None)

    def grant(self) -> list[int]:
        """The processes that may now go on."""
        granted = []
        for number, permit in list(self._waiting.items()):
            if self._is_free(number, permit):
                self._held[number].add(self._waiting.pop(number))
                granted.append(number)
        return granted

    def _is_free(self, number: int, permit: Permit) -> bool:
        held = [each for permits in self._held.values() for each in permits]
        asked = list(self._waiting.values())
        match permit:
            case Permit.AUTOTUNING:
                return Permit.AUTOTUNING not in held
            case Permit.STEP:  # a waiting large step goes first, or it would wait for ever
                has_room = held.count(Permit.STEP) < self._steps_at_once
                return has_room and Permit.LARGE_STEP not in held + asked
            case Permit.LARGE_STEP:
                return Permit.STEP not in held and Permit.LARGE_STEP not in held
            case Permit.TURN:  # turns begin when everyone waits for one, and go in order
                return asked.count(Permit.TURN) == len(self._held) and number == min(self._held)
