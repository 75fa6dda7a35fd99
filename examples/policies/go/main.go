// Two-strikes tolerates one failed slot, and rolls back at the second.
package main

import (
	"encoding/json"
	"fmt"
	"os"
)

// question holds the fields that this policy reads. The contract, wit/2/policy.wit, has the rest.
type question struct {
	Hook    string `json:"hook"`
	Failed  uint32 `json:"failed"`
	Slot    uint32 `json:"slot"`
	Message string `json:"message"`
}

type answer struct {
	Action string `json:"action"`
	Reason string `json:"reason"`
}

func onFailure(q question) answer {
	if q.Failed < 2 {
		return answer{"continue", "Tolerating the first failure"}
	}
	return answer{"rollback", fmt.Sprintf("Second failure: slot %d %s", q.Slot, q.Message)}
}

func run() error {
	var q question
	if err := json.NewDecoder(os.Stdin).Decode(&q); err != nil {
		return fmt.Errorf("cannot read the question: %w", err)
	}
	// A command declares no hooks, so it may be asked about any.
	if q.Hook != "on-failure" {
		return fmt.Errorf("this policy answers on-failure, not %q", q.Hook)
	}
	return json.NewEncoder(os.Stdout).Encode(onFailure(q))
}

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
