"""Netfilter's interfaces: nfnetlink, conntrack, nflog and the nft program."""
