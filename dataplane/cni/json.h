/* Just enough JSON to pick a few members out of a configuration. The agent does the real parsing. */
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define JSON_SPACE " \t\r\n"

static const char *json_skip_space(const char *at)
{
    return at + strspn(at, JSON_SPACE);
}

/* `at` is an opening quote. Returns what follows the closing one, or NULL. */
static const char *json_skip_string(const char *at)
{
    for (at++; *at != '"'; at++) {
        if (*at == '\\')
            at++;
        if (!*at)
            return NULL;
    }
    return at + 1;
}

/* Returns the comma or bracket that follows the value at `at`, or NULL. */
static const char *json_skip_value(const char *at)
{
    size_t depth = 0;

    while (at && *at) {
        if (*at == '"') {
            at = json_skip_string(at);
            continue;
        }
        if (depth == 0 && strchr(",}]", *at))
            return at;
        if (strchr("{[", *at))
            depth++;
        else if (strchr("}]", *at))
            depth--;
        at++;
    }
    return NULL;
}

/* The value of the object's own member `name`, or NULL. Members of nested objects do not count. */
static const char *json_member(const char *object, const char *name)
{
    const char *at = json_skip_space(object);
    size_t length = strlen(name);

    if (*at != '{')
        return NULL;
    do {
        const char *key = json_skip_space(at + 1);
        const char *key_end = *key == '"' ? json_skip_string(key) : NULL;

        if (!key_end || *(at = json_skip_space(key_end)) != ':')
            return NULL;
        const char *value = json_skip_space(at + 1);
        at = json_skip_value(value);
        if (at && (size_t)(key_end - key) == length + 2 && memcmp(key + 1, name, length) == 0)
            return value;
    } while (at && *at == ',');
    return NULL;
}

/* Decodes the escape after a backslash, or gives 0. Of \uXXXX it takes only ASCII, which is how Go
 * writes '<', '>' and '&'; runtimes pass other letters on as UTF-8. */
static char json_unescape(const char **at)
{
    char escape = *(*at)++;
    unsigned int code;

    if (escape == '"' || escape == '\\' || escape == '/')
        return escape;
    if (escape != 'u' || strspn(*at, "0123456789abcdefABCDEF") < 4 || sscanf(*at, "%4x", &code) != 1)
        return 0;
    *at += 4;
    return code < 0x80 ? (char)code : 0;
}

/* Copies the string at `value`. False if there is none, or it does not fit. */
static bool json_copy_string(const char *value, char *out, size_t size)
{
    size_t length = 0;

    if (!value || *value++ != '"')
        return false;
    while (*value != '"') {
        char letter = *value++;

        if (letter == '\\')
            letter = json_unescape(&value);
        if (!letter || length + 1 >= size)
            return false;
        out[length++] = letter;
    }
    out[length] = '\0';
    return true;
}

static void json_print_string(const char *text)
{
    putchar('"');
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (*at < ' ' || *at == '"' || *at == '\\' || *at == 0x7f)
            printf("\\u%04x", *at);
        else
            putchar(*at);
    }
    putchar('"');
}
