// Reads a question from standard input.

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define JSMN_STRICT
#define JSMN_PARENT_LINKS
#include <jsmn.h>

// One process answers one question, so nothing is freed.
struct question {
    char *text;
    jsmntok_t *tokens;
    int count;
};

static _Noreturn void fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static struct question read_question(void) {
    struct question q = {0};
    size_t capacity = 0;
    // JSON holds no NUL, so this reads to the end.
    ssize_t length = getdelim(&q.text, &capacity, '\0', stdin);
    if (length < 0) fail("cannot read the question");

    // The first pass only counts the tokens.
    jsmn_parser parser;
    jsmn_init(&parser);
    q.count = jsmn_parse(&parser, q.text, length, NULL, 0);
    if (q.count < 1) fail("the question is not a JSON object");
    q.tokens = calloc(q.count, sizeof *q.tokens);
    if (!q.tokens) fail("out of memory");
    jsmn_init(&parser);
    q.count = jsmn_parse(&parser, q.text, length, q.tokens, q.count);
    if (q.count < 1 || q.tokens[0].type != JSMN_OBJECT) fail("the question is not a JSON object");
    return q;
}

static bool equals(const struct question *q, const jsmntok_t *token, const char *text) {
    size_t length = token->end - token->start;
    return length == strlen(text) && memcmp(q->text + token->start, text, length) == 0;
}

// Only the keys of one object count: each of `earlier_failures` has a `slot` too.
static const jsmntok_t *field_of(const struct question *q, int object, const char *key, jsmntype_t type) {
    for (int i = object + 1; i + 1 < q->count; i++) {
        const jsmntok_t *token = &q->tokens[i];
        if (token->parent == object && equals(q, token, key) && token[1].type == type) return &token[1];
    }
    fprintf(stderr, "the question has no valid \"%s\"\n", key);
    exit(1);
}

static const jsmntok_t *field(const struct question *q, const char *key, jsmntype_t type) {
    return field_of(q, 0, key, type);
}

static inline unsigned long number_of(const struct question *q, int object, const char *key) {
    const jsmntok_t *token = field_of(q, object, key, JSMN_PRIMITIVE);
    const char *digits = q->text + token->start;
    if (digits + strspn(digits, "0123456789") != q->text + token->end) fail("expected a whole number");
    return strtoul(digits, NULL, 10);
}

static inline unsigned long number(const struct question *q, const char *key) { return number_of(q, 0, key); }

// A field of the first object in a list.
static inline unsigned long number_in_first(const struct question *q, const char *list, const char *key) {
    const jsmntok_t *items = field(q, list, JSMN_ARRAY);
    if (items->size == 0) fail("the list is empty");
    return number_of(q, (int)(items - q->tokens) + 1, key);
}
