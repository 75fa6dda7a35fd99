"""Tolerates one failed slot, and rolls back at the second."""

# componentize-py generates wit_world from the contract. To let an editor see it, run
#   componentize-py --wit-path wit/2 --world on-failure-hook bindings .
from wit_world import exports
from wit_world.exports.on_failure import Action, Answer, Question


# componentize-py finds the class by the name of the interface.
class OnFailure(exports.OnFailure):
    def decide(self, question: Question) -> Answer:
        if question.failed < 2:
            return Answer(Action.CONTINUE, "Tolerating the first failure", memo=None)
        reason = f"Second failure: slot {question.slot} {question.message}"
        return Answer(Action.ROLLBACK, reason, memo=None)
