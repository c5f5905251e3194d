/* One call by the runtime: its environment, its configuration, and how it fails. */
#pragma once

#include <errno.h>
#include <stdarg.h>

#include "json.h"

#define MAX_CONFIG_BYTES (1 << 20)

enum cni_error {
    INCOMPATIBLE_VERSION = 1,
    INVALID_ENVIRONMENT = 4,
    IO_FAILURE = 5,
    UNDECODABLE = 6,
    INVALID_CONFIG = 7,
    TRY_AGAIN_LATER = 11,
    INTERNAL = 999,
};

static const char *const VERSIONS[] = {"0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0", NULL};

static char config[MAX_CONFIG_BYTES + 2];
static char cni_version[16] = "1.1.0";

/* The value of an environment variable, or "" if it is not set. */
static const char *variable(const char *name)
{
    const char *value = getenv(name);

    return value ? value : "";
}

static bool command_is(const char *name)
{
    return strcmp(variable("CNI_COMMAND"), name) == 0;
}

static bool is_one_of(const char *text, const char *const *choices)
{
    while (*choices && strcmp(text, *choices) != 0)
        choices++;
    return *choices != NULL;
}

/* Prints a CNI error and exits. */
__attribute__((noreturn, format(printf, 2, 3))) static void fail(enum cni_error code, const char *format, ...)
{
    char message[1024];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);
    printf("{\"cniVersion\":");
    json_print_string(cni_version);
    printf(",\"code\":%d,\"msg\":", code);
    json_print_string(message);
    puts("}");
    exit(EXIT_FAILURE);
}

/* Reads the configuration, and answers in its version from here on. False if it names none. */
static bool read_config(void)
{
    char asked[sizeof(cni_version)];
    size_t length = fread(config, 1, MAX_CONFIG_BYTES + 1, stdin);

    if (ferror(stdin))
        fail(IO_FAILURE, "cannot read the network configuration: %s", strerror(errno));
    if (length > MAX_CONFIG_BYTES)
        fail(INVALID_CONFIG, "the network configuration is larger than %d bytes", MAX_CONFIG_BYTES);
    if (!json_copy_string(json_member(config, "cniVersion"), asked, sizeof(asked)))
        return false;
    strcpy(cni_version, asked);
    return true;
}

static void print_versions(void)
{
    printf("{\"cniVersion\":");
    json_print_string(cni_version);
    printf(",\"supportedVersions\":[");
    for (size_t i = 0; VERSIONS[i]; i++)
        printf("%s\"%s\"", i ? "," : "", VERSIONS[i]);
    puts("]}");
}
