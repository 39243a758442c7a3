"""The entries of vehicles into junctions, and which of two entries has priority."""

import attrs
import numpy as np

from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import LightState, RoadMap

RANK_RED, RANK_YIELD, RANK_UNSIGNED, RANK_PRIORITY = range(4)
"""The priority ranks of a vehicle that enters a junction, in increasing order."""
_SIGN_RANKS = {"stop": RANK_YIELD, "yield": RANK_YIELD, "priority": RANK_PRIORITY}
_ARRIVAL_DISTANCE = 5.0
"""A vehicle has arrived at a stop line when its front is within this many metres of it."""
_ARRIVAL_TOLERANCE = 1.0
"""Two arrivals within this many seconds are simultaneous."""
_TURN_DISTANCE = 30.0


@attrs.frozen(eq=False, kw_only=True)
class JunctionEntries:
    """N entries into a junction. A path that starts inside one has an entry at its first step."""

    crossings: lanes.Crossings
    times: Array
    """(N,) On the scene's clock."""
    arrival_times: Array
    """(N,) When the front first came within `_ARRIVAL_DISTANCE` of the line, or the path's start if later."""
    is_arrival_observed: Array
    """(N,) False if the path starts after its arrival."""
    ranks: Array
    """(N,) One of the `RANK_` constants."""
    signs: Array
    """(N,) The sign of the entry lane, or an empty string if it has none or its light is on."""
    forwards: Array
    """(N,) The direction of the entry lane."""


@lanes.cache_weakly
def _get_entry_gates(road: RoadMap) -> Array:
    """Return the index (L + 1,) of the gate that leads to each junction lane, or -1 unless there is exactly one."""
    network = lanes.get_network(road)
    lane_indices = {lane: index for index, lane in enumerate(network.lanes)}
    gates, gate_counts = np.full(len(network.lanes) + 1, -1), np.zeros(len(network.lanes) + 1, int)
    for gate_index, gate in enumerate(network.gates):
        queue = [] if gate.lane.in_intersection else [lane_indices[gate.lane]]
        for lane in queue:
            queue += [i for i in network.successors[lane] if network.in_intersection[i] and i not in queue]
        gates[queue[1:]] = gate_index
        gate_counts[queue[1:]] += 1
    return np.where(gate_counts == 1, gates, -1)


def _find_initial_entries(road: RoadMap, paths: Array, directions: Array) -> lanes.Crossings:
    """Return a crossing, at its first known step, for each of `paths` (P, T) that starts inside a junction."""
    network, is_known = lanes.get_network(road), np.isfinite(paths)
    rows = np.flatnonzero((is_known[:, :-1] & is_known[:, 1:]).any(1))
    steps = (is_known[rows, :-1] & is_known[rows, 1:]).argmax(1)
    lane_indices, cosines = network.locate(paths[rows, steps], directions[rows, steps])
    gates = _get_entry_gates(road)[lane_indices]
    is_inside = (gates >= 0) & (cosines > np.cos(lanes.TURN_ANGLE))
    rows, steps, gates = rows[is_inside], steps[is_inside], gates[is_inside]
    is_near = is_known[rows] & (lanes.compute_arc_length(paths[rows]) <= _TURN_DISTANCE)
    last_steps = paths.shape[1] - 1 - is_near[:, ::-1].argmax(1)
    angles = np.angle(directions[rows, last_steps] * network.forwards[gates].conj())
    turns = np.stack([angles > lanes.TURN_ANGLE, np.abs(angles) <= lanes.TURN_ANGLE, angles < -lanes.TURN_ANGLE], -1)
    # A path that has not turned yet may still take any turn that its entry lane allows.
    lane_turns = np.array([network.lanes[index].turn for index in lane_indices[is_inside]], object)
    is_undecided = turns[:, 1] & (lane_turns != "straight")
    turns[is_undecided] = network.turns[gates[is_undecided]]
    return lanes.Crossings(rows, gates, steps, np.zeros(len(rows)), turns)


def find_entries(road: RoadMap, paths: Array, directions: Array, times: Array, front_offsets: Array) -> JunctionEntries:
    """Find where P paths enter a junction.

    Args:
        road: The map.
        paths: (P, T) Complex positions.
        directions: (P, T) The direction of the yaw.
        times: (P, T) On the scene's clock.
        front_offsets: (P,) The metres from a position to the vehicle's front.
    """
    network = lanes.get_network(road)
    initial, observed = _find_initial_entries(road, paths, directions), network.find_crossings(paths)
    crossed = lanes.Crossings(
        *map(np.concatenate, zip(attrs.astuple(initial), attrs.astuple(observed), strict=True)),
    )
    is_initial, entry_times = np.arange(len(crossed.path)) < len(initial.path), crossed.interpolate(times)

    states = np.where(crossed.turns, network.get_light_states(crossed.gate, entry_times), LightState.OFF)
    has_light = (states != LightState.OFF).any(-1)
    # The light at an unrecorded entry is unknown, so that entry is assumed to be legal.
    may_proceed = is_initial | ((states == LightState.GREEN) | (states == LightState.YELLOW)).any(-1)
    signs = np.where(has_light, "", np.array([gate.lane.sign or "" for gate in network.gates], str)[crossed.gate])
    sign_ranks = np.array([_SIGN_RANKS.get(sign, RANK_UNSIGNED) for sign in signs], int)

    distances = lanes.compute_arc_length(paths)
    arrival_distances = crossed.interpolate(distances) - _ARRIVAL_DISTANCE - front_offsets[crossed.path]
    has_arrived = np.isfinite(paths[crossed.path]) & (distances[crossed.path] >= arrival_distances[:, None])
    return JunctionEntries(
        crossings=crossed,
        times=entry_times,
        arrival_times=times[crossed.path, has_arrived.argmax(1)],
        is_arrival_observed=arrival_distances > 0,
        ranks=np.where(has_light, np.where(may_proceed, RANK_PRIORITY, RANK_RED), sign_ranks),
        signs=signs,
        forwards=network.forwards[crossed.gate],
    )


def compare_entries(
    egos: JunctionEntries, ego_rows: Array, agents: JunctionEntries, agent_rows: Array
) -> tuple[Array, Array]:
    """Compare N pairs of entries into one junction.

    Returns:
        Whether the agent has priority (N,), and whether the ego entered out of order at an all-way stop (N,).
    """
    ego_ranks, agent_ranks = egos.ranks[ego_rows], agents.ranks[agent_rows]
    ego_signs, agent_signs = egos.signs[ego_rows], agents.signs[agent_rows]
    relative_direction = agents.forwards[agent_rows] * egos.forwards[ego_rows].conj()
    is_oncoming = relative_direction.real < -0.7
    is_from_right = ~is_oncoming & (relative_direction.imag > 0.5)
    goes_straight = (agents.crossings.turns[agent_rows] == (False, True, False)).all(1)
    turns_across = is_oncoming & ~egos.crossings.turns[ego_rows, 1] & goes_straight

    agent_lead = egos.arrival_times[ego_rows] - agents.arrival_times[agent_rows]
    is_all_way_stop = (ego_signs == "stop") & (agent_signs == "stop")
    is_order_known = is_all_way_stop & egos.is_arrival_observed[ego_rows]
    arrived_first = is_order_known & (agent_lead > _ARRIVAL_TOLERANCE)
    yields_to_right = (ego_signs == "priority_to_right") & (agent_signs == "priority_to_right")
    yields_to_right |= is_order_known & (np.abs(agent_lead) <= _ARRIVAL_TOLERANCE)
    # Where the map has no sign, an unmapped arrow may protect the turn.
    yields_when_turning = (ego_ranks == RANK_PRIORITY) | (ego_ranks == RANK_YIELD) & ~is_all_way_stop
    wins_tie = arrived_first | yields_to_right & (is_from_right | turns_across) | yields_when_turning & turns_across
    has_priority = (agent_ranks > ego_ranks) | (agent_ranks == ego_ranks) & wins_tie
    return has_priority, arrived_first & (agents.times[agent_rows] > egos.times[ego_rows])
