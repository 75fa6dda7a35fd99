// Tolerates one failed slot, and rolls back at the second.

#include "question.h"

int main(void) {
    struct question q = read_question();
    // A command declares no hooks, so it may be asked about any.
    if (!equals(&q, field(&q, "hook", JSMN_STRING), "on-failure")) fail("this policy answers only on-failure");

    if (number(&q, "failed") < 2) {
        puts("{\"action\":\"continue\",\"reason\":\"Tolerating the first failure\"}");
    } else {
        // jsmn leaves strings escaped, so the message can go back into JSON as it is.
        const jsmntok_t *message = field(&q, "message", JSMN_STRING);
        printf("{\"action\":\"rollback\",\"reason\":\"Second failure: slot %lu %.*s\"}\n",
               number(&q, "slot"), message->end - message->start, q.text + message->start);
    }
    return 0;
}
