"""Capturing a pod's packets into a pcap file."""
