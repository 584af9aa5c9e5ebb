"""Lets the processes that tests start skip their imports, which take a trainer 7 s and the command line 1 s.

`hook/sitecustomize.py` runs as each Python process starts. If the process is one of the modules that it lists, the
hook hands its arguments, environment and standard streams to a fork server that has imported everything already, and
stays behind as a proxy. The forked process runs the real code. It gets every signal that the proxy gets, including
SIGKILL and SIGSTOP, and the proxy ends the way that it ended.

A forked process is not a descendant of whoever started it, and all forks of one server share a hash seed. So a test
of either takes the fixture `fresh_processes`, workers and users' scripts are never forked, and `--no-fork-server`
turns all of this off. The hook also makes every process collect its garbage less often.
"""
