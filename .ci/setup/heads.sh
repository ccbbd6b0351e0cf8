# The projects that publish draft heads, without what only their training needs.
# tests/heads/test_projects.py holds Draftline's drafts against their forward passes.
python3 -m pip install --quiet --no-deps --no-compile --upgrade --target .venv-heads \
    dflash==0.1.0 specforge==0.2.0 speculators==0.9.0
