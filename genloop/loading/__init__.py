"""From a folder, a file or a hub id to open sessions, in five steps.

1. Resolve the name to a folder on disk, and to one export in it.
     sources.py      `Origin`, which leads through steps 1 to 3
     hub.py          which files of a repository to download; snapshots.py talks to the hub
     contents.py     what file names tell: an export, a checkpoint, an adapter or nothing usable
     conversions.py  a checkpoint becomes an export
     layouts/        `choose` picks the export that fits the device and the precision
2. Read the folder's configs.
     configs.py      `ModelConfigs` parses each file once, for all of step 3
3. Make a `Manifest`. The later steps read no config.
     layouts/        the layout's `read` names the graphs and their sizes
     omissions.py    refuses an export that lacks a part of its model
     windows.py      adds the sliding windows
     ropes.py        adds the stretched ropes
4. Run the graph passes, which genloop/graph/pipeline.py lists.
     prepare.py      keeps their result in the disk cache, so that a warm start skips this step
5. Open the sessions.
     decoder.py      steps 4 and 5 for the decoder, and for the graphs that run with it at each pass
     stages.py       steps 4 and 5 for any other graph
     session.py      `Settings`, and the session options that follow from them

Beside these: adapters.py reads LoRA adapters, identity.py hashes a model's files, and failures.py explains errors.
"""
