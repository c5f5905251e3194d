/* The timed loops. Python opens the sockets, pins the threads and reads the clocks. */

#include <errno.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

enum {
    MESSAGE_BYTES = 64,
    LARGEST_BLOCK = 115001,
    LONG_BLOCK_FACTOR = 5,
    OPERATIONS_PER_CLOCK_READ = 8,
    POLLS_BEFORE_SLEEPING = 2000,
};

/* A stream's writes, which average 64 KiB. One size would just fit or just miss a super-packet at some MTU.
 */
static const ssize_t block_bytes[OPERATIONS_PER_CLOCK_READ] = {
    17011, LARGEST_BLOCK, 41983, 91139, 29693, 103423, 54269, 71769,
};

/* All contenders copy to and from the same memory, since a copy's speed depends on where that lies. */
static _Alignas(4096) char client_buffer[LARGEST_BLOCK * LONG_BLOCK_FACTOR];
static _Alignas(4096) char server_buffer[LARGEST_BLOCK * LONG_BLOCK_FACTOR];

/* Both ends of one workload. */
struct session {
    int client;
    int server; /* a listener, where each operation connects anew */
    struct sockaddr_storage destination;
    atomic_long served;
    long begun;
};

/* One operation: the client begins, the server serves, the client finishes. Each step sets errno
 * when it fails. */
struct workload {
    bool (*begin)(struct session *);
    bool (*serve)(struct session *);
    bool (*finish)(struct session *);
};

static bool is_complete(ssize_t moved, ssize_t wanted)
{
    if (moved >= 0 && moved != wanted)
        errno = EPIPE;
    return moved == wanted;
}

static bool put(int socket, const char *buffer, ssize_t length)
{
    return is_complete(send(socket, buffer, length, MSG_NOSIGNAL), length);
}

/* Whether this thread has a core to itself, and so waits by polling. */
static _Thread_local bool polls;

/* It gives up after a while, since the servers of the contenders that are not running share one core. */
static void poll_briefly(int socket)
{
    struct pollfd wanted = {.fd = socket, .events = POLLIN};

    for (int i = 0; polls && i < POLLS_BEFORE_SLEEPING && poll(&wanted, 1, 0) == 0; i++)
        continue;
}

static bool get(int socket, char *buffer, ssize_t length)
{
    poll_briefly(socket);
    return is_complete(recv(socket, buffer, length, MSG_WAITALL), length);
}

static bool echo(int socket)
{
    return get(socket, server_buffer, MESSAGE_BYTES) && put(socket, server_buffer, MESSAGE_BYTES);
}

static bool send_message(struct session *session)
{
    return put(session->client, client_buffer, MESSAGE_BYTES);
}

static bool take_message(struct session *session)
{
    return get(session->server, server_buffer, MESSAGE_BYTES);
}

static bool answer_message(struct session *session)
{
    return echo(session->server);
}

static bool take_answer(struct session *session)
{
    return get(session->client, client_buffer, MESSAGE_BYTES);
}

static ssize_t next_to_send(struct session *session)
{
    return block_bytes[session->begun++ % OPERATIONS_PER_CLOCK_READ];
}

static ssize_t next_to_take(struct session *session)
{
    long taken = atomic_load_explicit(&session->served, memory_order_relaxed);

    return block_bytes[taken % OPERATIONS_PER_CLOCK_READ];
}

static bool send_block(struct session *session)
{
    return put(session->client, client_buffer, next_to_send(session));
}

static bool take_block(struct session *session)
{
    return get(session->server, server_buffer, next_to_take(session));
}

static bool send_long_block(struct session *session)
{
    return put(session->client, client_buffer, next_to_send(session) * LONG_BLOCK_FACTOR);
}

static bool take_long_block(struct session *session)
{
    return get(session->server, server_buffer, next_to_take(session) * LONG_BLOCK_FACTOR);
}

static bool connect_and_send(struct session *session)
{
    const struct timeval patience = {.tv_sec = 10};
    const struct sockaddr *destination = (const struct sockaddr *)&session->destination;

    session->client = socket(destination->sa_family, SOCK_STREAM, 0);
    return session->client >= 0 &&
           setsockopt(session->client, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)) == 0 &&
           connect(session->client, destination, sizeof(session->destination)) == 0 && send_message(session);
}

/* The server closes first. A client in TIME_WAIT would run out of ports, and time the search for one. */
static bool accept_and_answer(struct session *session)
{
    poll_briefly(session->server);
    int accepted = accept(session->server, NULL, NULL);

    return accepted >= 0 && echo(accepted) && close(accepted) == 0;
}

static bool take_answer_and_close(struct session *session)
{
    if (!take_answer(session))
        return false;
    poll_briefly(session->client);
    return is_complete(recv(session->client, client_buffer, 1, 0), 0) && close(session->client) == 0;
}

static bool do_nothing(struct session *session)
{
    (void)session;
    return true;
}

const struct workload request_response = {send_message, answer_message, take_answer};
const struct workload connect_request_close = {connect_and_send, accept_and_answer, take_answer_and_close};
const struct workload small_udp = {send_message, take_message, do_nothing};
const struct workload stream = {send_block, take_block, do_nothing};
const struct workload long_stream = {send_long_block, take_long_block, do_nothing};

static double now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* The server counts, so a datagram that was lost is no operation. */
static bool serve_one(const struct workload *workload, struct session *session)
{
    if (!workload->serve(session))
        return false;
    atomic_fetch_add_explicit(&session->served, 1, memory_order_relaxed);
    return true;
}

/* Play the client for `seconds`, and the server too unless another thread does. */
bool drive(const struct workload *workload, struct session *session, double seconds, bool also_serve)
{
    polls = !also_serve;
    for (double deadline = now() + seconds; now() < deadline;) {
        for (int i = 0; i < OPERATIONS_PER_CLOCK_READ; i++) {
            if (!workload->begin(session) || (also_serve && !serve_one(workload, session)) ||
                !workload->finish(session))
                return false;
        }
    }
    return true;
}

/* Play the server until its socket is shut down. */
void serve(const struct workload *workload, struct session *session)
{
    polls = true;
    while (serve_one(workload, session))
        continue;
}

long served(struct session *session)
{
    return atomic_load_explicit(&session->served, memory_order_relaxed);
}

const size_t session_size = sizeof(struct session);

/* `session` is `session_size` zeroed bytes. */
void prepare(struct session *session, int client, int server)
{
    socklen_t length = sizeof(session->destination);

    session->client = client;
    session->server = server;
    getpeername(client, (struct sockaddr *)&session->destination, &length);
}
