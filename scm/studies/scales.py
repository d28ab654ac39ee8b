"""The rows that give a study's scores their scale: each teacher's, and real data's, under the arms' own protocols."""

from functools import partial

from scm.evaluation import examining
from scm.evaluation.references import conditioned
from scm.models import loading
from scm.models.standing import Score
from scm.runtime.console import counted
from scm.runtime.hardware import best_device
from scm.studies.results import Arm
from scm.training.planning.plan import Plan, scorer_of
from scm.training.provenance import Provenance


def of(arms: dict[str, list[Arm]], plans: dict[str, Plan]) -> dict[str, list[Score]]:
    """Variants share a row if they have the same teacher, and sample it alike."""
    finished = {variant: done for variant, group in arms.items() if (done := [a for a in group if not a.problem])}
    shared: dict[object, str] = {}
    for variant, group in finished.items():
        plan = plans[variant]
        scale = examining.students_guidance(plan.info, plan.config.eval.guidance)
        shared.setdefault((Provenance(group[0].folder).teacher_source(), scale, plan.config.eval.n), variant)
    teachers = {variant: _teachers_scores(finished[variant], plans[variant]) for variant in shared.values()}
    teachers = {variant: scores for variant, scores in teachers.items() if scores}
    rows = {}
    for variant, scores in teachers.items():
        whose = f" of {variant}" * (len(teachers) > 1)
        rows[f"teacher{whose}, {counted(scores[0]['steps'], 'step')}"] = scores
    first: Score = next((group[0].history[-1]["scores"][-1] for group in finished.values()), {})
    return rows | ({"real data": [first["real"]]} if "real" in first else {})


def _teachers_scores(group: list[Arm], plan: Plan) -> list[Score]:
    settings = plan.config.eval
    trust = plan.config.trust_code or plan.config.net.name
    device = best_device()
    model = loading.load(group[0].folder.model, device, trust)
    teacher = Provenance(group[0].folder).teacher(model, trust)
    if not teacher:
        return []
    scorer = scorer_of(plan, device)
    teacher = conditioned(examining.as_teacher_of(model, teacher), plan.data)
    score = partial(examining.teachers_score, model, teacher, scorer, int(settings.n), guidance=settings.guidance)
    return [score(seed=arm.seed) for arm in group]
