// Tolerates one failed slot, and rolls back at the second.
// With the settings {"strict": true}, it rolls back at the first.

#include "question.h"

int main(void) {
    struct json q = read_question();
    // A command declares no hooks, so it may be asked about any.
    if (strcmp(string(&q, "hook"), "on-failure") != 0) fail("this policy answers only on-failure");

    struct json settings = json_in(&q, "context.settings");
    bool strict = has(&settings, "strict") && boolean(&settings, "strict");
    bool first = integer(&q, "failed") < 2;
    if (first && !strict) {
        puts("{\"action\":\"continue\",\"reason\":\"Tolerating the first failure\"}");
    } else {
        printf("{\"action\":\"rollback\",\"reason\":\"%s failure: slot %lld %s\"}\n",
               first ? "First" : "Second", integer(&q, "slot"), escape(string(&q, "message")));
    }
    return 0;
}
