"""The machinery of `aiocomm run`, in the order in which it acts.

supervisor    the launcher's own two processes, and the signals that they get
rendezvous    the hosts meet in the job's store, and are given their ranks
job           starts this host's ranks (process, output), and answers their failures
failover      keeps the job open to newcomers once its first store is lost
"""
