from cutegemm.planning.device import Device
from cutegemm.planning.plan import Choice, Plan, make_plan
from cutegemm.planning.problem import Problem
from cutegemm.planning.spec import KernelConfig


def choose_plan(problem: Problem, device: Device) -> Plan:
    swapped = problem.signature().out_major == "m"
    return make_plan(
        problem, Choice(KernelConfig(128, 128, 5, pingpong=True, cluster_m=2), swapped), device
    )
