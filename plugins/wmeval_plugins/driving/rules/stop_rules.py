"""Rules at stop lines: red lights and stop signs."""

from collections.abc import Sequence
from typing import override

import attrs
import numpy as np

from wmeval_plugins.driving.rules.rule import Drives, Rule, Verdicts, Violation
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import LightState

_RED_STATES = (LightState.RED, LightState.RED_YELLOW)


def _find_approaches(drives: Drives, distance: float, is_gate_selected: Sequence[bool]) -> tuple[Array, Array, Array]:
    """Return drives (N,), selected gates (N,) and a mask (N, T): the front is within `distance` before the gate."""
    drive, gate, past, across = drives.network.find_approaches(drives.fronts, distance)
    is_selected = np.array(is_gate_selected, bool)[gate]
    return (
        drive[is_selected],
        gate[is_selected],
        ((past <= 0) & (past >= -distance) & (across >= 0) & (across < 1))[is_selected],
    )


@attrs.frozen(kw_only=True)
class RedLight(Rule):
    """The front may not cross a stop line while its light is red."""

    distance: float = attrs.field(default=5.0, validator=attrs.validators.ge(0))
    """Facing a red light within this many metres of its line is an occasion, as is crossing at any colour."""
    yellow: bool = False
    """Whether crossing on yellow is a violation too."""
    arrows: bool = True
    """Whether a light governs only the turns that it shows. If not, any light that is not red allows all turns."""
    turn_on_red: bool = False
    """Whether turning right on red is allowed."""

    def _classify_signals(self, states: Array, turns: Array) -> tuple[Array, Array]:
        """Return whether the light `states` (..., 3) forbid all of `turns`, and whether they allow all of them."""
        is_active = (turns | (not self.arrows)) & (states != LightState.OFF)
        must_stop = np.isin(states, (*_RED_STATES, LightState.YELLOW) if self.yellow else _RED_STATES) & is_active
        must_stop[..., 2] &= ~(turns[..., 2] & self.turn_on_red)
        may_proceed = (is_active & ~must_stop).any(-1)
        return must_stop.any(-1) & ~may_proceed, may_proceed & ~(must_stop.any(-1) & self.arrows)

    def find_red_approaches(self, drives: Drives) -> tuple[Array, Array, Array]:
        """Return the drive, gate and step indices (N,) at which a front faces a red light within `distance`."""
        network = drives.network
        drive, gate, is_near = _find_approaches(drives, self.distance, [bool(gate.lights) for gate in network.gates])
        pair, step = is_near.nonzero()
        drive, gate = drive[pair], gate[pair]
        faces_red = self._classify_signals(
            network.get_light_states(gate, drives.times[drive, step]), network.turns[gate]
        )[0]
        faces_red &= (drives.directions[drive, step] * network.forwards[gate].conj()).real > 0.5
        return drive[faces_red], gate[faces_red], step[faces_red]

    @override
    def judge(self, drives: Drives) -> Verdicts:
        network, crossed = drives.network, drives.crossings
        drive, gate, _ = self.find_red_approaches(drives)
        occasions = set(zip(drive.tolist(), gate.tolist(), strict=True))

        times, speeds = crossed.interpolate(drives.times), crossed.interpolate(drives.states[..., 3])
        states = network.get_light_states(crossed.gate, times)
        forbidden, allowed = self._classify_signals(states, crossed.turns)
        violations: dict[tuple[int, int], Violation] = {}
        for index in np.flatnonzero(forbidden | allowed):
            occasion, line = (int(crossed.path[index]), int(crossed.gate[index])), network.gates[crossed.gate[index]]
            occasions.add(occasion)
            if forbidden[index] and occasion not in violations:
                violations[occasion] = Violation(
                    drive=occasion[0],
                    time=times[index],
                    measured=LightState(states[index].max()).name.lower(),
                    limit="green" if self.yellow else "green or yellow",
                    details={"lane": line.lane.id, "speed": speeds[index]},
                    mark=(line.left, line.right),
                )
        return Verdicts(drives.count_occasions(occasions), list(violations.values()))


@attrs.frozen(kw_only=True)
class StopSign(Rule):
    """A vehicle must stop shortly before the line of a stop sign, unless a light at that line is on."""

    distance: float = attrs.field(default=5.0, validator=attrs.validators.gt(0))
    """Metres before the line within which a stop counts."""
    speed: float = attrs.field(default=0.5, validator=attrs.validators.ge(0))
    """The maximum speed that counts as stopped, in m/s."""

    @override
    def judge(self, drives: Drives) -> Verdicts:
        network, crossed, past_step_count = drives.network, drives.crossings, drives.past.shape[1]
        has_stop_sign = [gate.lane.sign == "stop" for gate in network.gates]
        if not any(has_stop_sign):
            return Verdicts(0)
        extended = drives.with_past
        speeds = np.abs(extended.states[..., 3])
        first_known = np.isfinite(extended.fronts + speeds).argmax(1)
        times, speeds_at_line = crossed.interpolate(drives.times), crossed.interpolate(speeds[:, past_step_count:])
        is_light_off = (network.get_light_states(crossed.gate, times) == LightState.OFF).all(-1)
        pairs = list(zip(crossed.path.tolist(), crossed.gate.tolist(), strict=True))
        first_crossing = {pair: index for index, pair in reversed(list(enumerate(pairs)))}

        occasions, violations = set(), []
        for drive, gate, is_near in zip(*_find_approaches(extended, self.distance, has_stop_sign), strict=True):
            line, index = network.gates[gate], first_crossing.get((drive, gate))
            if index is None:
                faces_line = (extended.directions[drive] * line.forward.conjugate()).real > 0.5
                if (is_near & faces_line & (speeds[drive] <= self.speed))[past_step_count:].any():
                    occasions.add((drive, gate))
            elif is_light_off[index]:
                is_near[past_step_count + crossed.step[index] + 1 :] = False
                min_speed = np.fmin.reduce(speeds[drive, is_near], initial=speeds_at_line[index])
                if min_speed <= self.speed:
                    occasions.add((drive, gate))
                elif not is_near[first_known[drive]]:  # otherwise it may have stopped before the recording
                    occasions.add((drive, gate))
                    violations.append(
                        Violation(
                            drive=drive,
                            time=times[index],
                            measured=min_speed,
                            limit=self.speed,
                            unit="m/s",
                            details={"lane": line.lane.id},
                            mark=(line.left, line.right),
                        )
                    )
        return Verdicts(drives.count_occasions(occasions), violations)
