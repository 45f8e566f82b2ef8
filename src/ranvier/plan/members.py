"""Cuts an ensemble's training plan into one for each member."""

from dataclasses import replace

from ranvier.plan import operations as ops


def split_members(plan: ops.Plan) -> list[ops.Plan]:
    """A plan for each member, with all the settings. The plan is not split if its members may interact."""
    ties = ops.HostStage | ops.SumOfSquares | ops.RowDots
    is_tied = plan.sharing or any(isinstance(op, ties) for op in plan.operations)
    if is_tied or len(plan.losses) < 2:
        return [plan]
    plans = [_keep_member(plan, loss) for loss in plan.losses]
    names = sorted(each.name for member in plans for each in member.parameters)
    return plans if names == sorted(each.name for each in plan.parameters) else [plan]


def _keep_member(plan: ops.Plan, loss: ops.RuleLoss | ops.SoftmaxLoss) -> ops.Plan:
    """One member's plan, which has the parameters that its loss depends on."""
    needed: set[object] = {loss.outputs}
    for op in reversed(plan.operations):
        if ops.value_written(op) in needed:
            needed.update(ops.operands_read(op))
    parameters = tuple(each for each in plan.parameters if each in needed)

    def is_own(op: ops.Operation) -> bool:
        if isinstance(op, ops.RuleLoss | ops.SoftmaxLoss):
            return op is loss
        return not isinstance(op, ops.Gradient | ops.Update | ops.LimitNorms) or op.parameter in parameters

    operations = ops.drop_unused(list(filter(is_own, plan.operations)), loss.outputs)
    return replace(plan, operations=operations, parameters=parameters, outputs=loss.outputs)
