"""The sub-scores that compare the ego with other agents: at-fault collisions and time to collision.

NAVSIM ignores an agent after a contact that is not the ego's fault, and one at-fault contact determines the score.
So only the first contact of each rollout with each agent is classified.
"""

import math

import attrs
import numpy as np
import torch
from torch import Tensor

from wmeval_plugins.driving.navsim.grid import Grid
from wmeval_plugins.driving.navsim.road import SimulatedStates
from wmeval_plugins.driving.navsim.scene import AGENT_STEP_COUNTS, AXLE_TO_CENTRE, DT, STEP_COUNT
from wmeval_plugins.driving.navsim.scene_batch import STOPPED_SPEED
from wmeval_sdk.scenes import boxes_overlap

_LOOKAHEADS = (0, 3, 6, 9)
"""The step counts by which time to collision extrapolates the ego at constant velocity."""
_MIN_TTC_SPEED = 0.005
_COS_AHEAD, _COS_BEHIND = math.cos(math.radians(30)), math.cos(math.radians(150))
_CELL_SIZE = 0.5
_NO_CONTACT = (STEP_COUNT + 1) * (_LOOKAHEADS[-1] + 1)


@attrs.frozen(eq=False)
class _Contacts:
    """C overlaps of an agent with the ego's box at a simulated state, extrapolated by `lookahead` steps."""

    state_index: Tensor
    lookahead: Tensor
    agent: Tensor

    def __getitem__(self, mask: Tensor) -> _Contacts:
        index = mask.nonzero()[:, 0]
        return _Contacts(self.state_index[index], self.lookahead[index], self.agent[index])

    @property
    def rollout(self) -> Tensor:
        return self.state_index // (STEP_COUNT + 1)

    @property
    def step(self) -> Tensor:
        return self.state_index % (STEP_COUNT + 1)


def _find_contacts(simulated: SimulatedStates) -> _Contacts:
    """Find every overlap of an agent with the ego's box, at each step and lookahead."""
    scene_batch, (scene_count, plan_count, step_count) = simulated.scene_batch, simulated.shape
    agents, agent_step_count = scene_batch.agents, AGENT_STEP_COUNTS[scene_batch.version]
    probes = [
        (step, lookahead)
        for step in range(step_count)
        for lookahead in _LOOKAHEADS
        if not lookahead or step + _LOOKAHEADS[-1] < agent_step_count
    ]
    step, lookahead = scene_batch.to_tensor(np.array(probes).T)

    # (B, probes, K): a grid group contains all ego boxes that are tested against the agents of one scene at one time.
    x, y, heading, cos, sin, speed = (
        values.mT.index_select(1, step)
        for values in (simulated.x, simulated.y, simulated.heading, simulated.cos, simulated.sin, simulated.speed)
    )
    distance = speed.mul_(lookahead[:, None].to(x) * DT)
    group = torch.arange(scene_count, device=x.device)[:, None] * agent_step_count + step + lookahead
    x, y = x.addcmul_(distance, cos).flatten(0, 1), y.addcmul_(distance, sin).flatten(0, 1)
    grid = Grid(x, y, group.flatten(), scene_count * agent_step_count, _CELL_SIZE)

    agent, time = agents.poses[..., 0].isfinite().nonzero().T
    poses, sizes, scene = agents.poses[agent, time].T, agents.sizes[agent].T, agents.scene[agent]
    axis_projections = torch.stack([poses[2].cos(), poses[2].sin()]).abs_()
    half_extents = (sizes[0] * axis_projections + sizes[1] * axis_projections.flip(0)) / 2 + simulated.radius[scene]
    box, point = grid.query_rectangles(
        poses[:2] - half_extents, poses[:2] + half_extents, scene * agent_step_count + time
    )
    ego = torch.stack([values.take(point) for values in (x, y, heading)])
    box_parameters = torch.stack([values.take(box) for values in (*poses, *sizes, *scene_batch.ego_sizes[scene].T)])
    agent_poses, agent_sizes, ego_sizes = box_parameters.T.split([3, 2, 2], 1)
    overlapping = boxes_overlap(ego.T, ego_sizes, agent_poses, agent_sizes).nonzero()[:, 0]

    point, agent = point[overlapping], agent[box[overlapping]]
    probe = point // plan_count % len(probes)
    return _Contacts(
        (agents.scene[agent] * plan_count + point % plan_count) * step_count + step[probe], lookahead[probe], agent
    )


def _select_first_contacts(simulated: SimulatedStates, contacts: _Contacts, is_counted: Tensor) -> _Contacts:
    """Select the earliest contact of each rollout with each agent, among those where `is_counted` is true."""
    plan_count = simulated.shape[1]
    pair = contacts.agent * plan_count + contacts.rollout % plan_count
    order = torch.where(is_counted, contacts.step * (_LOOKAHEADS[-1] + 1) + contacts.lookahead, _NO_CONTACT + 1)
    earliest = order.new_full([len(simulated.scene_batch.agents.scene) * plan_count], _NO_CONTACT)
    earliest.scatter_reduce_(0, pair, order, "amin")
    return contacts[order == earliest[pair]]


def _compute_bearing(simulated: SimulatedStates, contacts: _Contacts) -> Tensor:
    """Return the cosine between the ego's heading and the line from its rear axle to the agent's centre."""
    agent_x, agent_y, _ = simulated.scene_batch.agents.poses[contacts.agent, contacts.step + contacts.lookahead].T
    x, y, cos, sin = (
        values.take(contacts.state_index) for values in (simulated.x, simulated.y, simulated.cos, simulated.sin)
    )
    dx, dy = agent_x - x + AXLE_TO_CENTRE * cos, agent_y - y + AXLE_TO_CENTRE * sin
    return torch.div(dx * cos + dy * sin, dx.hypot(dy))


def _classify_fault(simulated: SimulatedStates, contacts: _Contacts) -> tuple[Tensor, Tensor]:
    """Return whether the ego is at fault anywhere, and whether it is at fault if off the road or between lanes."""
    agents, state_index = simulated.scene_batch.agents, contacts.state_index
    bumper, size = simulated.get_poses(state_index), simulated.get_ego_sizes(state_index)
    forward = torch.stack([simulated.cos.take(state_index), simulated.sin.take(state_index)], -1)
    bumper[:, :2] += size[:, :1] / 2 * forward
    size[:, 0] = 0
    is_frontal = boxes_overlap(bumper, size, agents.poses[contacts.agent, contacts.step], agents.sizes[contacts.agent])
    is_moving = simulated.speed.take(state_index) > STOPPED_SPEED
    is_from_behind = _compute_bearing(simulated, contacts) < _COS_BEHIND
    return is_moving & (agents.stopped[contacts.agent] | (~is_from_behind & is_frontal)), is_moving & ~is_from_behind


def compute_collision_scores(simulated: SimulatedStates) -> tuple[Tensor, Tensor]:
    """Return no at-fault collision (1, 0.5 for a static object, or 0) and time to collision (1 or 0), each (B, K)."""
    no_collision, time_to_collision = simulated.x.new_ones(2, *simulated.shape[:2])
    contacts = _find_contacts(simulated)
    if not len(contacts.agent):
        return no_collision, time_to_collision
    is_tested = contacts.step + _LOOKAHEADS[-1] < AGENT_STEP_COUNTS[simulated.scene_batch.version]
    collisions = _select_first_contacts(simulated, contacts, contacts.lookahead == 0)
    predicted = _select_first_contacts(
        simulated, contacts, is_tested & (simulated.speed.take(contacts.state_index) >= _MIN_TTC_SPEED)
    )

    # Lateral contacts depend on the ego's position on the map, which is looked up once for both scores.
    at_fault, is_fault_possible = _classify_fault(simulated, collisions)
    bearing = _compute_bearing(simulated, predicted)
    is_violation = torch.cat([at_fault, bearing > _COS_AHEAD])
    state_index = torch.cat([collisions.state_index, predicted.state_index])
    if len(lateral := (torch.cat([is_fault_possible, ~(bearing < _COS_BEHIND)]) & ~is_violation).nonzero()[:, 0]):
        is_predicted, state_index = lateral >= len(at_fault), state_index[lateral]
        is_violation[lateral] = simulated.is_off_road_or_between_lanes(state_index) | (
            is_predicted & simulated.is_axle_in_intersection(state_index)
        )
    at_fault, violates_ttc = is_violation.split([len(at_fault), len(bearing)])

    is_static = simulated.scene_batch.agents.static[collisions.agent]
    collision_score = torch.where(at_fault, is_static.to(no_collision) / 2, 1)
    no_collision.view(-1).scatter_reduce_(0, collisions.rollout, collision_score, "amin")
    time_to_collision.view(-1).scatter_reduce_(0, predicted.rollout, (~violates_ttc).to(time_to_collision), "amin")
    return no_collision, time_to_collision
