/* The CNI plugin. Nodes have no Python, so this static program hands each call to the agent's socket.
 * protocol.py describes the messages. */
#define _GNU_SOURCE

#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "call.h"
#include "loopback.h"

/* install.py knows our copies by this text, so it must never change. */
#define ABOUT "The CNI plugin of dataplane-agent"

#define DEFAULT_WAIT_SECONDS 30
#define MAX_WAIT_SECONDS 600
#define STDIO_SECONDS 30
#define RETRY_MICROSECONDS 50000
#define NO_ANSWER (-1)

static const char *const COMMANDS[] = {"ADD", "DEL", "CHECK", "STATUS", "GC", NULL};
static const char *const FORWARDED[] = {"CNI_COMMAND", "CNI_CONTAINERID", "CNI_NETNS",
                                        "CNI_IFNAME",  "CNI_ARGS",        NULL};

static struct sockaddr_un agent = {.sun_family = AF_UNIX};
static char state_dir[sizeof(agent.sun_path) - sizeof("/cni.sock") + 1];
static char *request;
static size_t request_length;
static char reply[2 * MAX_CONFIG_BYTES];
static double deadline;

static double now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void locate_agent(void)
{
    if (!json_copy_string(json_member(config, "stateDir"), state_dir, sizeof(state_dir)) || *state_dir != '/')
        fail(INVALID_CONFIG,
             "stateDir must be the agent's --state-dir: an absolute path of at most %zu bytes",
             sizeof(state_dir) - 1);
    snprintf(agent.sun_path, sizeof(agent.sun_path), "%s/cni.sock", state_dir);
}

static double wait_seconds(void)
{
    const char *setting = json_member(config, "agentWaitSeconds");
    double seconds = setting ? strtod(setting, NULL) : DEFAULT_WAIT_SECONDS;

    if (!(seconds > 0 && seconds <= MAX_WAIT_SECONDS))
        fail(INVALID_CONFIG, "agentWaitSeconds must be a number above 0 and at most %d", MAX_WAIT_SECONDS);
    return seconds;
}

static void build_request(void)
{
    FILE *stream = open_memstream(&request, &request_length);

    if (!stream)
        fail(INTERNAL, "out of memory");
    for (const char *const *name = FORWARDED; *name; name++)
        fprintf(stream, "%s=%s%c", *name, variable(*name), '\0');
    fprintf(stream, "%c%s", '\0', config);
    if (fclose(stream) != 0)
        fail(INTERNAL, "out of memory");
}

/* Waits until the connection is ready for `event`. False if the deadline passes first. */
static bool ready_in_time(int connection, short event)
{
    struct pollfd watched = {.fd = connection, .events = event};
    double left = deadline - now();

    errno = ETIMEDOUT;
    return left > 0 && poll(&watched, 1, (int)(left * 1000) + 1) > 0;
}

static bool send_request(int connection)
{
    for (size_t sent = 0; sent < request_length;) {
        if (!ready_in_time(connection, POLLOUT))
            return false;
        ssize_t count = send(connection, request + sent, request_length - sent, MSG_NOSIGNAL);
        if (count < 0)
            return false;
        sent += (size_t)count;
    }
    return shutdown(connection, SHUT_WR) == 0;
}

/* Reads the reply up to its final zero byte. One without that is from an agent that died halfway. */
static bool receive_reply(int connection)
{
    size_t length = 0;

    do {
        if (!ready_in_time(connection, POLLIN))
            return false;
        errno = ECONNRESET;
        ssize_t count = recv(connection, reply + length, sizeof(reply) - length, 0);
        if (count <= 0)
            return false;
        length += (size_t)count;
    } while (reply[length - 1] != '\0');
    errno = EPROTO;
    return *reply >= '0' && *reply <= '9' && strchr(reply, '\n');
}

/* Returns the reply's CNI error code, 0 for success, or NO_ANSWER with the cause in errno. */
static int ask_agent(void)
{
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);

    if (connection < 0)
        return NO_ANSWER;
    bool answered = connect(connection, (struct sockaddr *)&agent, sizeof(agent)) == 0 &&
                    send_request(connection) && receive_reply(connection);
    int cause = errno;
    close(connection);
    errno = cause;
    return answered ? atoi(reply) : NO_ANSWER;
}

/* An ADD waits for an agent that restarts. Asking again is safe: a repeated ADD gives the same result. */
static bool should_ask_again(int code)
{
    bool not_ready = code == TRY_AGAIN_LATER || (code == NO_ANSWER && errno != EACCES);

    /* The last try keeps time for an answer, so that the agent's own reason is the one reported. */
    return command_is("ADD") && not_ready && deadline - now() > 4 * RETRY_MICROSECONDS / 1e6;
}

/* Saves the request in a file, for the agent to apply when it is back. The file is written under a hidden
 * name and then renamed, so the agent never reads half of it. */
static bool save_pending_delete(void)
{
    char folder[sizeof(state_dir) + sizeof("/deleted")], draft[PATH_MAX], path[PATH_MAX];

    snprintf(folder, sizeof(folder), "%s/deleted", state_dir);
    if (mkdir(folder, 0700) < 0 && errno != EEXIST)
        return errno == ENOENT; /* no state, as after a reboot: there is nothing to free */
    snprintf(draft, sizeof(draft), "%s/.XXXXXX", folder);

    int file = mkstemp(draft);
    if (file < 0)
        return false;
    snprintf(path, sizeof(path), "%s/%d-%s", folder, (int)getpid(), strrchr(draft, '.') + 1);
    bool written = write(file, request, request_length) == (ssize_t)request_length;
    if (close(file) == 0 && written && rename(draft, path) == 0)
        return true;
    unlink(draft);
    return false;
}

/* Sends the call to the agent and prints its reply. Returns the exit status. */
static int relay_to_agent(void)
{
    double seconds = wait_seconds();
    int code;

    locate_agent();
    build_request();
    deadline = now() + seconds;
    alarm((unsigned int)seconds + STDIO_SECONDS);
    while (should_ask_again(code = ask_agent()))
        usleep(RETRY_MICROSECONDS);

    if (code != NO_ANSWER && !(code == TRY_AGAIN_LATER && command_is("DEL"))) {
        fputs(strchr(reply, '\n') + 1, stdout);
        return code == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    if (code == NO_ANSWER && errno == EACCES)
        fail(IO_FAILURE, "only root may use %s", agent.sun_path);
    if (!command_is("DEL"))
        fail(TRY_AGAIN_LATER, "dataplane-agent does not answer at %s (%s); try again later", agent.sun_path,
             strerror(errno));
    /* A failed DEL would keep the pod from ending. Even if the request cannot be saved, the agent frees the
     * pod's address once its veth is gone. */
    if (!save_pending_delete())
        fprintf(stderr, "cannot save the DEL for the agent in %s: %s\n", state_dir, strerror(errno));
    return EXIT_SUCCESS;
}

/* Answers STATUS with success, without asking the agent, which wrote the conflist only once it could serve
 * pods. A failure would turn the Node NotReady, which evicts its pods and keeps crashed containers down,
 * although the kernel forwards without the agent. */
static int report_status(void)
{
    if (strcmp(cni_version, "1.1.0") != 0)
        fail(INCOMPATIBLE_VERSION, "STATUS needs cniVersion 1.1.0");
    return EXIT_SUCCESS;
}

/* Handles SIGALRM, so that a blocked read or write cannot keep the runtime waiting for ever. */
static void on_timeout(int signal_number)
{
    static const char error[] = "{\"cniVersion\":\"1.1.0\",\"code\":5,"
                                "\"msg\":\"timed out on standard input, standard output or stateDir\"}\n";

    (void)signal_number;
    /* Output may be what is stuck. */
    fcntl(STDOUT_FILENO, F_SETFL, O_NONBLOCK);
    _exit(write(STDOUT_FILENO, error, sizeof(error) - 1) < 0 ? 2 : EXIT_FAILURE);
}

int main(int argc, char **argv)
{
    if (command_is("")) {
        fputs(ABOUT ". The container runtime calls it, with CNI_COMMAND set.\n", stderr);
        return EXIT_FAILURE;
    }
    signal(SIGALRM, on_timeout);
    alarm(STDIO_SECONDS);

    bool has_version = read_config();
    if (command_is("VERSION")) {
        print_versions();
        return EXIT_SUCCESS;
    }
    if (!is_one_of(variable("CNI_COMMAND"), COMMANDS))
        fail(INVALID_ENVIRONMENT, "unknown CNI_COMMAND '%.32s'", variable("CNI_COMMAND"));
    if (!has_version)
        fail(UNDECODABLE, "the network configuration is not a JSON object with a cniVersion");
    if (!is_one_of(cni_version, VERSIONS))
        fail(INCOMPATIBLE_VERSION, "cniVersion '%s' is not supported; use 0.3.0 to 1.1.0", cni_version);
    if (argc > 0 && strcmp(basename(argv[0]), "loopback") == 0) {
        serve_loopback();
        return EXIT_SUCCESS;
    }
    return command_is("STATUS") ? report_status() : relay_to_agent();
}
