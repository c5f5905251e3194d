/* The `loopback` plugin, which containerd runs for every pod. It needs no agent. */
#pragma once

#include <fcntl.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "call.h"

static void enter_pod_namespace(void)
{
    /* Without O_NONBLOCK, a path that names a pipe would block. */
    int namespace = open(variable("CNI_NETNS"), O_RDONLY | O_NONBLOCK);

    if (namespace < 0 || setns(namespace, CLONE_NEWNET) < 0)
        fail(INVALID_ENVIRONMENT, "cannot enter CNI_NETNS '%s': %s", variable("CNI_NETNS"), strerror(errno));
}

static void print_loopback_result(void)
{
    const char *previous = json_member(config, "prevResult");

    /* In a chain, the result that counts is that of the plugin which made the pod's interface. */
    if (previous && *previous == '{') {
        printf("%.*s\n", (int)(json_skip_value(previous) - previous), previous);
        return;
    }
    printf("{\"cniVersion\":\"%s\",\"interfaces\":[{\"name\":\"lo\",\"sandbox\":", cni_version);
    json_print_string(variable("CNI_NETNS"));
    printf("}],\"ips\":[{%s\"address\":\"127.0.0.1/8\",\"interface\":0}]}\n",
           cni_version[0] == '0' ? "\"version\":\"4\"," : "");
}

/* ADD brings the pod's lo up, and CHECK tests that it is. */
static void serve_loopback(void)
{
    struct ifreq link = {.ifr_name = "lo"};

    if (!command_is("ADD") && !command_is("CHECK"))
        return; /* lo goes with its namespace, so there is nothing to free */
    enter_pod_namespace();

    int control = socket(AF_INET, SOCK_DGRAM, 0);
    if (control < 0 || ioctl(control, SIOCGIFFLAGS, &link) < 0)
        fail(INTERNAL, "cannot read the state of lo: %s", strerror(errno));
    if (command_is("CHECK")) {
        if (!(link.ifr_flags & IFF_UP))
            fail(INTERNAL, "lo is down");
        return;
    }
    link.ifr_flags |= IFF_UP;
    if (ioctl(control, SIOCSIFFLAGS, &link) < 0)
        fail(INTERNAL, "cannot bring lo up: %s", strerror(errno));
    print_loopback_result();
}
