// Tolerates one failed slot, and rolls back at the second.

/**
 * The fields that this policy reads. wit/2/policy.wit has the rest, which are camelCase here.
 * @typedef {object} Question
 * @property {number} failed How many slots have failed, this one included.
 * @property {number} slot The failed task's slot.
 * @property {string} message How it failed, for people.
 */

/**
 * @typedef {object} Answer
 * @property {"abort" | "rollback" | "continue" | "retry" | "accept"} action
 * @property {string} reason
 */

// jco finds the export by the name of the interface.
export const onFailure = {
  /**
   * @param {Question} question
   * @returns {Answer}
   */
  decide({ failed, slot, message }) {
    if (failed < 2) {
      return { action: "continue", reason: "Tolerating the first failure" };
    }
    return { action: "rollback", reason: `Second failure: slot ${slot} ${message}` };
  },
};
