"""The rules of the Service table, `inet dataplane`.

The rules are the same on every node: Services, pods and peers are only elements of sets and maps. `skeleton`
assembles the table, and `sets` says what each set holds. Most chains and sets exist once for each address
family, with a 4 or a 6 after the name, which is left out below.

A packet meets the base chains of `hooks` in this order. Those marked (nat) see only a flow's first packet,
and conntrack translates the rest.

    prerouting   check_source              drops a pod's packet that has a forged source
                 translate_arriving (nat)  sends a packet for a frontend to `arriving`
    forward      check_forwarded           drops invalid packets, refuses a ClusterIP's unknown ports,
                                           and copies DNS replies to the agent
    postrouting  translate_leaving (nat)   decides, in `leaving`, whether to masquerade a Service flow
                 masquerade_pods (nat)     masquerades what pods send out of the cluster
                 check_leaving             counts a new flow, and gives it our timeouts

The node's own packets start at `translate_own` (nat), which leads to `own`, and `check_output`, and go on to
postrouting. Packets for the node end at `check_input`, which guards the tunnel's port, and `translate_input`.

The first packet to a frontend then goes through the chains of `services`:

    arriving, own  start here; a client from elsewhere under `externalTrafficPolicy: Local` takes `outsider`
    admit          checks the source ranges, and labels the flow as ours
    choose         translates to the client's affinity (`recall`), or else to a random backend
    empty          drops or refuses, if `choose` found no backend

and at postrouting through those of `masquerade`:

    to_backend     stores the affinity (`remember`), and asks whether the reply would come back by itself
    masquerade     if it would not, picks a source port (`choose_port`) and address

A chain named `dropped_<reason>`, `rejected_<reason>` or `redirected_<reason>` counts, logs and ends the
packet: see `dataplane.drops.rules`. Network policy has a table of its own: see `dataplane.policy`.
"""
