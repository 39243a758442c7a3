"""Derives variants from closed-loop scenarios: adds an adversary, and checks that the variant is fair."""

from collections.abc import Sequence

import attrs
import numpy as np
import shapely

import wmeval_sdk as wm
from wmeval_plugins.driving import motion
from wmeval_plugins.driving.adversarial.adversaries import SCRIPTS, Adversary, AdversaryKind, Approach
from wmeval_plugins.driving.adversarial.paths import SmoothPath
from wmeval_plugins.driving.closed_loop.collisions import find_first_collisions
from wmeval_plugins.driving.closed_loop.rollouts import Scenarios
from wmeval_plugins.driving.episodes import SceneWindows, get_episode
from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import box_corners, boxes_overlap

REACTION_TIME, EVASIVE_DECELERATION = 0.5, 7.0
"""The evasive manoeuvre brakes on the route at this many m/s^2, from this many seconds after the hazard's onset."""
_MIN_SPEED = 3.0
_MAX_ACCELERATION = 9.0
"""In m/s^2: the tyre friction on a dry road, which bounds the adversary and the evasive manoeuvre."""
_CLEARANCE = 0.3
"""The metres around the ego's corridor and around the adversary that recorded road users must keep clear."""


@attrs.frozen(eq=False)
class Origin:
    """One row of the recorded scenarios, with what all of its variants share."""

    row: int
    approach: Approach
    is_off_route: Array
    """(A,) The recorded road users that never enter the ego's corridor."""
    ego: Array
    """(T, 4) The recorded ego, continued along the route at its last speed."""


@attrs.frozen(eq=False)
class Variant:
    """A scenario with an adversary."""

    sample: wm.Sample
    seed: int
    origin: Origin
    adversary: Adversary
    is_retained: Array
    """(A,) The recorded road users that remain."""
    stop_position: complex
    """Where the evasive manoeuvre ends."""


def build_origin(scenarios: Scenarios, row: int, times: Array) -> Origin:
    """Prepare the scenario `row`, whose log is sampled at `times` (T,)."""
    log, start = scenarios.log, len(scenarios.history) - 1
    route, ego = SmoothPath.from_polyline(lanes.to_complex(scenarios.routes[row])), log.ego[row].copy()
    arc_length, offset = route.project(complex(*ego[start, :2]))
    approach = Approach(
        route=route,
        arc_length=arc_length,
        offset=offset,
        speed=ego[start, 3],
        length=log.ego_size[row, 0],
        road=get_episode(scenarios.samples[row]).get_road_map(),
        now=log.now[row],
        times=times,
    )
    last = start + scenarios.step_counts[row]
    last_arc_length, last_offset = route.project(complex(*ego[last, :2]))
    elapsed, last_speed = times[last + 1 :] - times[last], np.nan_to_num(ego[last, 3])
    ego[last + 1 :] = route.compute_states(
        last_arc_length + last_speed * elapsed, np.full_like(elapsed, last_speed), last_offset
    )

    # Replayed traffic cannot react to an ego that brakes, and a recorded leader would hide the adversary.
    centreline = shapely.multilinestrings(
        [shapely.linestrings(points) for points in (scenarios.routes[row], approach.nominal_states[:, :2])]
    )
    corridor = shapely.buffer(centreline, log.ego_size[row, 1] / 2 + _CLEARANCE)
    shapely.prepare(corridor)
    corners = box_corners(log.agents[row, :, start:], log.agent_sizes[row, :, None])
    is_present = np.isfinite(corners).all((2, 3))
    is_inside = np.zeros_like(is_present)
    is_inside[is_present] = shapely.intersects(corridor, shapely.polygons(corners[is_present]))
    return Origin(row, approach, (log.agent_ids[row] != "") & ~is_inside.any(1), ego)


def derive_variant(
    scenarios: Scenarios, origin: Origin, kind: AdversaryKind, sample: wm.Sample, seed: int
) -> Variant | wm.Skip:
    """Return the variant that `seed` determines, or a `Skip` unless it is feasible, hazardous and survivable."""
    approach, log, row, start = origin.approach, scenarios.log, origin.row, len(scenarios.history) - 1
    if not approach.speed >= _MIN_SPEED:
        return wm.Skip(sample.id, f"the ego starts at under {_MIN_SPEED:g} m/s")
    adversary = SCRIPTS[kind](approach, np.random.default_rng(seed))
    if isinstance(adversary, str):
        return wm.Skip(sample.id, adversary)
    braking_time = adversary.onset + REACTION_TIME
    evasive = approach.drive({braking_time: approach.speed, braking_time + approach.speed / EVASIVE_DECELERATION: 0})
    paths = np.stack([adversary.states, evasive])[:, start:, :2]
    if motion.compute_kinematics(paths, approach.times[start:]).acceleration.max() > _MAX_ACCELERATION:
        return wm.Skip(sample.id, "the adversary or the evasive manoeuvre would exceed the tyre friction")

    size, agent_sizes = np.array(adversary.size), log.agent_sizes[row]
    is_hit = boxes_overlap(adversary.states, size + 2 * _CLEARANCE, log.agents[row], agent_sizes[:, None]).any(1)
    is_retained = origin.is_off_route & ~is_hit
    agents = np.concatenate([adversary.states[None], log.agents[row, is_retained]])[:, start:]
    sizes = np.concatenate([size[None], agent_sizes[is_retained]])
    _, (nominal_index, evasive_index) = find_first_collisions(
        np.stack([approach.nominal_states, evasive])[:, start:],
        log.ego_size[[row, row]],
        np.stack([agents, agents]),
        np.stack([sizes, sizes]),
        scenarios.dt,
    )
    if nominal_index != 0:
        return wm.Skip(sample.id, "an ego that does not react misses the adversary")
    if evasive_index >= 0:
        return wm.Skip(sample.id, "the evasive manoeuvre collides too")
    return Variant(sample, seed, origin, adversary, is_retained, complex(*evasive[-1, :2]))


def build_variant_scenarios(recorded: Scenarios, variants: Sequence[Variant]) -> Scenarios:
    """Return the scenarios of `variants`, whose origins are rows of `recorded`. Each lasts the complete horizon."""
    log, rows, start = recorded.log, [variant.origin.row for variant in variants], len(recorded.history) - 1
    adversaries, step_count = [variant.adversary for variant in variants], log.ego.shape[1]
    is_retained = np.stack([variant.is_retained for variant in variants])

    def prepend_adversary(added: Sequence[object], values: Array, padding: object) -> Array:
        mask = is_retained.reshape(is_retained.shape + (1,) * (values.ndim - 2))
        retained = np.where(mask, values[rows], np.array(padding, values.dtype))
        return np.concatenate([np.array(added, values.dtype)[:, None], retained], axis=1)

    states = [adversary.states for adversary in adversaries]
    windows = SceneWindows(
        now=log.now[rows],
        ego=np.stack([variant.origin.ego for variant in variants]),
        ego_size=log.ego_size[rows],
        agents=prepend_adversary(states, log.agents, np.nan),
        agent_sizes=prepend_adversary([adversary.size for adversary in adversaries], log.agent_sizes, np.nan),
        agent_kinds=prepend_adversary([adversary.kind for adversary in adversaries], log.agent_kinds, 0),
        agent_ids=prepend_adversary(["adversary"] * len(rows), log.agent_ids, ""),
    )
    first_steps = prepend_adversary([start] * len(rows), recorded.first_steps, step_count)
    # Agents that appear together are shuffled, so that the adversary's index does not identify it.
    random_keys = [np.random.default_rng([variant.seed, 1]).random(first_steps.shape[1]) for variant in variants]
    order = np.lexsort((np.stack(random_keys), first_steps))[:, : 1 + is_retained.sum(1).max()]
    ordered = np.arange(len(rows))[:, None], order
    return attrs.evolve(
        recorded,
        samples=[variant.sample for variant in variants],
        seeds=[variant.seed for variant in variants],
        log=windows.select_agents(order),
        causal_agents=prepend_adversary(states, recorded.causal_agents, np.nan)[ordered],
        first_steps=first_steps[ordered],
        step_counts=np.full(len(rows), step_count - 1 - start),
        goals=np.array([variant.stop_position for variant in variants]),
        routes=[recorded.routes[row] for row in rows],
        commands=[recorded.commands[row] for row in rows],
    )
