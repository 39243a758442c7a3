"""Traffic rules, for open-loop plans and closed-loop rollouts."""

import wmeval_sdk as wm

_SUITES_MODULE = "wmeval_plugins.driving.suites"


@wm.hookimpl
def wmeval_metrics() -> wm.Entries:
    """Register the rules and their mean."""
    return {
        "overall": (f"{__name__}.rule:Overall", "Mean compliance with the run's traffic rules."),
        "step_compliance": (f"{__name__}.step_compliance:StepCompliance", "The % of steps without a violation."),
        "red_light": (f"{__name__}.stop_rules:RedLight", "Rule: do not cross a stop line on red."),
        "stop_sign": (f"{__name__}.stop_rules:StopSign", "Rule: stop fully at a stop sign."),
        "right_of_way": (f"{__name__}.right_of_way:RightOfWay", "Rule: leave a gap for traffic with priority."),
        "speed_limit": (f"{__name__}.lane_rules:SpeedLimit", "Rule: do not exceed the lane's limit."),
        "off_road": (f"{__name__}.lane_rules:OffRoad", "Rule: keep every corner on the road."),
        "wrong_way": (f"{__name__}.lane_rules:WrongWay", "Rule: do not drive against a lane."),
        "solid_line": (f"{__name__}.lane_rules:SolidLine", "Rule: do not cross a solid line."),
        "forbidden_zone": (f"{__name__}.lane_rules:ForbiddenZone", "Rule: stay out of forbidden zones."),
    }


@wm.hookimpl
def wmeval_tasks() -> wm.Entries:
    """Register the task `traffic-rules`, and the closed loop of the suite `planning`."""
    return {
        "traffic-rules": (f"{__name__}.task:TrafficRules", "Checks each plan in its recorded scene."),
        "closed-loop-planner": (
            f"{_SUITES_MODULE}:ClosedLoopPlanner",
            "The closed loop, with the planner as the model.",
        ),
    }


@wm.hookimpl
def wmeval_suites() -> wm.Entries:
    """Register the suite `planning`."""
    return {"planning": (f"{_SUITES_MODULE}:build_planning_suite", "Algorithm 14: open loop, rules and closed loop.")}


@wm.hookimpl
def wmeval_recipes() -> wm.Entries:
    """Register the recipe `traffic-rules`."""
    return {"traffic-rules": (f"{__name__}.task:build_recipe", "Lights, signs, priority, speed and lane keeping.")}
