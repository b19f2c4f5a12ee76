"""The worker's processes: a keeper, a supervisor that imports torch once, and each run's forks.

keeper        ends all below it and removes the scratch folder, whatever else dies
  supervisor  speaks with the server; forks, watches and limits the runs
    rank      runs the script, in a process group of its own, under the guard; the first of a
              run may fork the others, which the supervisor adopts
    snapshot  a fork of a rank that waits to go on as a later run
    matcher   where the ranks of a run meet, if there are several
"""
