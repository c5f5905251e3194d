"""The base chains, where packets enter the table, and the checks that they lead to."""

from dataplane.kernel.netfilter.syntax import FAMILIES, IpFamily
from dataplane.kernel.tags import POD_LINK_PREFIX
from dataplane.limits import Limits
from dataplane.nftables.ruleset.names import (
    CLOSING_SET,
    DNS_LOG_GROUP,
    SERVICE_LABEL,
)


def base_chains(limits: Limits) -> str:
    """Declares the chains on netfilter's hooks, and the short ones that serve both families.

    The nat chains see only a flow's first packet, and come just before kube-proxy's. They also see the
    refusal of a first packet, which is the one thing that they get in the reply direction.
    """
    dns_rate = f"{limits.netlink_dns_reply_rate}/second burst 500 packets"
    return f"""
    chain check_source {{
        type filter hook prerouting priority raw
        iifname "{POD_LINK_PREFIX}*" goto from_pod
        ip daddr 127.0.0.0/8 iif != lo goto dropped_spoofed_source
        ip saddr 127.0.0.0/8 iif != lo goto dropped_spoofed_source
    }}
    chain from_pod {{
        iifname . ip saddr @pods4 ip daddr != 127.0.0.0/8 accept
        iifname . ip6 saddr @pods6 accept
        ip6 daddr ff02::/16 drop comment "what any IPv6 link says by itself"
        goto dropped_spoofed_source
    }}
    chain check_forwarded {{
        type filter hook forward priority filter - 10
        ct state invalid,new jump check_unanswered
        ct status snat meta l4proto tcp goto check_masqueraded
        meta l4proto udp ct original proto-dst 53 goto copy_dns_reply
    }}
    chain check_masqueraded {{
        tcp flags fin update @{CLOSING_SET} {{ ct id }}
        ct status ! assured tcp flags == ack ct direction reply goto note_clash
    }}
    chain check_unanswered {{
        ct state invalid jump stray4
        ct state invalid jump stray6
        ct state new ip daddr @cluster_ips4 goto missing_port4
        ct state new ip6 daddr @cluster_ips6 goto missing_port6
    }}
    chain note_clash {{
        jump note_clash4
        jump note_clash6
    }}
    # The agent reads DNS replies to put names into flow records.
    chain copy_dns_reply {{
        oifname "{POD_LINK_PREFIX}*" ct direction reply limit rate {dns_rate} \\
            log group {DNS_LOG_GROUP} snaplen 1100 queue-threshold 1
    }}
    chain check_input {{
        type filter hook input priority filter - 10
        ct original ip saddr 127.0.0.0/8 jump restore_loopback_destination
        udp dport @tunnel_port goto to_tunnel
    }}
    chain to_tunnel {{
        ct label {SERVICE_LABEL} goto dropped_tunnel_stranger
        ip saddr @tunnel_peers4 ip daddr @tunnel_address4 accept
        ip6 saddr @tunnel_peers6 ip6 daddr @tunnel_address6 accept
        iif != lo goto dropped_tunnel_stranger
    }}
    # A stray packet of a translated flow is not translated, and reaches this node's stack. The reset
    # that answers it would end the real connection.
    chain check_output {{
        type filter hook output priority filter - 10
        ip saddr 0.0.0.0 jump restore_loopback_source
        ct state invalid tcp flags rst counter name no_flow drop
        ct state new tcp flags & (syn | ack) != syn jump await_answer
        meta l4proto udp ct original proto-dst 53 goto copy_dns_reply
    }}
    chain await_answer {{
        meta priority set {FAMILIES[0].frontend} map @sizes4 goto await_answer4
        meta priority set {FAMILIES[1].frontend} map @sizes6 goto await_answer6
    }}
    chain translate_arriving {{
        type nat hook prerouting priority -110
        ct direction reply accept
        ip saddr @local_pods4 iif @links goto dropped_spoofed_source
        ip6 saddr @local_pods6 iif @links goto dropped_spoofed_source
        ip saddr @over_share4 jump no_room4
        ip6 saddr @over_share6 jump no_room6
        meta priority set {FAMILIES[0].frontend} map @sizes4 goto arriving4
        meta priority set {FAMILIES[1].frontend} map @sizes6 goto arriving6
    }}
    chain translate_own {{
        type nat hook output priority -110
        ct direction reply accept
        meta priority set {FAMILIES[0].frontend} map @sizes4 goto own4
        meta priority set {FAMILIES[1].frontend} map @sizes6 goto own6
        oif != lo ip daddr @cluster_ips4 goto own_missing_port4
        oif != lo ip6 daddr @cluster_ips6 goto own_missing_port6
    }}
    chain translate_input {{
        type nat hook input priority 90
        ct direction reply accept
        meta nfproto ipv4 goto entering4
        meta nfproto ipv6 goto entering6
    }}
    chain translate_leaving {{
        type nat hook postrouting priority 90
        ct direction reply accept
        meta nfproto ipv4 goto leaving4
        meta nfproto ipv6 goto leaving6
    }}
    # After the operator's own rules, so that their SNAT wins.
    chain masquerade_pods {{
        type nat hook postrouting priority 190
        ct direction reply accept
        ip saddr @local_pods4 goto pod_leaving4
        ip6 saddr @local_pods6 goto pod_leaving6
    }}
    chain refuse {{
        meta l4proto tcp reject with tcp reset
        reject
    }}
"""


def loopback_chains() -> str:
    """Declares the chains that hide 127.0.0.1 from routing when such a client's Service leads elsewhere.

    So `route_localnet` is not needed, which would open the node's loopback whenever the table is gone.
    """
    ours = f"ct label {SERVICE_LABEL}"
    return f"""
    chain hide_loopback_source {{
        type filter hook output priority -101
        ip saddr 127.0.0.0/8 {ours} ct status dnat ct direction original ip saddr set 0.0.0.0
    }}
    chain restore_loopback_source {{
        {ours} ip saddr 0.0.0.0 ip saddr set ct original ip saddr
    }}
    chain hide_loopback_destination {{
        type filter hook prerouting priority -99
        ip daddr 127.0.0.0/8 {ours} ct status snat ct direction reply ip daddr set ct reply ip daddr
    }}
    chain restore_loopback_destination {{
        {ours} ct direction reply ip daddr set ct original ip saddr
    }}
"""


def check_chains(family: IpFamily) -> str:
    """Declares the chains that drop invalid packets, clients over their limit, and abuse of the tunnel."""
    v, ip = family.version, family.ip
    return f"""
    # Conntrack does not translate what it finds invalid, so it would show an address that must not be seen.
    chain stray{v} {{
        {ip} saddr @local_pods{v} goto dropped_no_flow
        {ip} daddr @local_pods{v} goto dropped_no_flow
        meta priority set {family.frontend} map @sizes{v} goto dropped_no_flow
    }}
    # For a client that holds too much of conntrack. Other machines still reach the node's own servers.
    chain no_room{v} {{
        {ip} saddr @local_pods{v} iif != lo goto dropped_flow_table_full
        {ip} daddr @local_pods{v} goto dropped_flow_table_full
        meta priority set {family.frontend} map @sizes{v} goto dropped_flow_table_full
    }}
    # Masquerade gives a packet this node's address, which peers trust. Sent to their tunnel port, it could
    # carry another packet with any pod's address as its source.
    chain only_to_pods{v} {{
        {ip} daddr != @local_pods{v} {ip} daddr != @peer_pods{v} goto dropped_tunnel_stranger
    }}
"""
