// Reads a question from standard input, and its values by path.
//
// A path is keys and list indexes joined by dots, such as "context.rollout.revision.number" or
// "candidates.0.slot", so it cannot name a key that contains a dot. Reading a value that is missing
// or of another type fails the policy: check an optional one with `has` first.
//
// One process answers one question, so nothing is freed.

#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define JSMN_STRICT
#define JSMN_PARENT_LINKS
#include <jsmn.h>

struct json {
    const char *text;
    jsmntok_t *tokens;
    int count;
};

static inline _Noreturn void fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static inline _Noreturn void expected(const char *what, const char *path) {
    fprintf(stderr, "expected %s at \"%s\"\n", what, path);
    exit(1);
}

static inline void *allocate(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) fail("out of memory");
    return memory;
}

static inline struct json parse(const char *text, const char *name) {
    struct json json = {.text = text};
    // The first pass only counts the tokens.
    jsmn_parser parser;
    jsmn_init(&parser);
    json.count = jsmn_parse(&parser, text, strlen(text), NULL, 0);
    if (json.count < 1) expected("a JSON object", name);
    json.tokens = allocate(json.count, sizeof *json.tokens);
    jsmn_init(&parser);
    json.count = jsmn_parse(&parser, text, strlen(text), json.tokens, json.count);
    if (json.count < 1 || json.tokens[0].type != JSMN_OBJECT) expected("a JSON object", name);
    return json;
}

static inline struct json read_question(void) {
    char *text = NULL;
    size_t capacity = 0;
    // JSON holds no NUL, so this reads to the end.
    if (getdelim(&text, &capacity, '\0', stdin) < 0) fail("cannot read the question");
    return parse(text, "standard input");
}

// The value under one key or index, which is the first `length` bytes of `step`.
static inline const jsmntok_t *child(const struct json *json, const jsmntok_t *parent, const char *step, int length) {
    bool is_index = parent->type == JSMN_ARRAY && length > 0 && (int)strspn(step, "0123456789") == length;
    long index = is_index ? strtol(step, NULL, 10) : 0;
    const jsmntok_t *end = json->tokens + json->count;
    for (const jsmntok_t *token = parent + 1; token < end && token->start < parent->end; token++) {
        if (token->parent != parent - json->tokens) continue;
        if (is_index && index-- == 0) return token;
        bool is_key = parent->type == JSMN_OBJECT && token->size == 1 && token->end - token->start == length;
        if (is_key && memcmp(json->text + token->start, step, length) == 0) return token + 1;
    }
    return NULL;
}

// NULL if the value is missing or null.
static inline const jsmntok_t *find(const struct json *json, const char *path) {
    const jsmntok_t *token = json->tokens;
    do {
        int length = strcspn(path, ".");
        token = child(json, token, path, length);
        if (!token) return NULL;
        path += length;
    } while (*path++);
    return token->type == JSMN_PRIMITIVE && json->text[token->start] == 'n' ? NULL : token;
}

static inline const jsmntok_t *require(const struct json *json, const char *path, jsmntype_t type, const char *what) {
    const jsmntok_t *token = find(json, path);
    if (!token || token->type != type) expected(what, path);
    return token;
}

// Whether the value is there, and not null.
static inline bool has(const struct json *json, const char *path) { return find(json, path) != NULL; }

// The length of a list.
static inline int count(const struct json *json, const char *path) {
    return require(json, path, JSMN_ARRAY, "a list")->size;
}

static inline bool boolean(const struct json *json, const char *path) {
    char first = json->text[require(json, path, JSMN_PRIMITIVE, "a boolean")->start];
    if (first != 't' && first != 'f') expected("a boolean", path);
    return first == 't';
}

static inline long long integer(const struct json *json, const char *path) {
    const jsmntok_t *token = require(json, path, JSMN_PRIMITIVE, "an integer");
    char *end;
    errno = 0;
    long long value = strtoll(json->text + token->start, &end, 10);
    if (errno || end != json->text + token->end) expected("an integer", path);
    return value;
}

static inline double number(const struct json *json, const char *path) {
    const jsmntok_t *token = require(json, path, JSMN_PRIMITIVE, "a number");
    char *end;
    double value = strtod(json->text + token->start, &end);
    if (end != json->text + token->end) expected("a number", path);
    return value;
}

static inline long hex4(const char *at) { return strtol((char[]){at[0], at[1], at[2], at[3], 0}, NULL, 16); }

// A string in UTF-8, with its escapes undone. A NUL or half a surrogate pair becomes U+FFFD.
static inline char *string(const struct json *json, const char *path) {
    const jsmntok_t *token = require(json, path, JSMN_STRING, "a string");
    char *text = allocate(token->end - token->start + 1, 1), *out = text;
    // jsmn has checked that each escape is whole.
    for (const char *in = json->text + token->start; in < json->text + token->end; in++) {
        if (*in != '\\') {
            *out++ = *in;
        } else if (*++in != 'u') {
            const char *letters = "\"\\/bfnrt", *bytes = "\"\\/\b\f\n\r\t";
            *out++ = bytes[strchr(letters, *in) - letters];
        } else {
            long code = hex4(in + 1);
            in += 4;
            long next = in[1] == '\\' && in[2] == 'u' ? hex4(in + 3) : 0;
            if ((code & 0xFC00) == 0xD800 && (next & 0xFC00) == 0xDC00) {
                code = 0x10000 + ((code & 0x3FF) << 10) + (next & 0x3FF);
                in += 6;
            }
            if (code == 0 || (code >= 0xD800 && code <= 0xDFFF)) code = 0xFFFD;
            int rest = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
            *out++ = "\x00\xC0\xE0\xF0"[rest] | code >> 6 * rest;
            while (rest--) *out++ = 0x80 | (code >> 6 * rest & 0x3F);
        }
    }
    return text;
}

// The object in a string that holds JSON as text, as `context.settings` and `context.extra` do.
static inline struct json json_in(const struct json *json, const char *path) { return parse(string(json, path), path); }

// Escapes text, so that it can go between quotes in an answer.
static inline char *escape(const char *text) {
    char *escaped = allocate(strlen(text) + 1, 6), *out = escaped;
    for (unsigned char c; (c = *text); text++) {
        if (c < ' ' || c == '"' || c == '\\') out += sprintf(out, "\\u%04x", c);
        else *out++ = c;
    }
    return escaped;
}
