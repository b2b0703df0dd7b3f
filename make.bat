@echo off
rem `make demo` and `make test` for Windows, which has no make. Each sets up its own virtual environment.
setlocal
cd /d "%~dp0"
set "EXTRA="
if "%~1" == "demo" set "EXTRA=demo"
if "%~1" == "test" set "EXTRA=dev"
if not defined EXTRA (
    echo usage: make demo, or make test 1>&2
    exit /b 2
)
if not exist .venv\Scripts\python.exe python -m venv .venv
if not exist .venv\Scripts\python.exe exit /b 1
.venv\Scripts\python.exe -m pip install --quiet torch==2.13.0 --editable ".[%EXTRA%]"
if errorlevel 1 exit /b 1
if "%~1" == "demo" (
    .venv\Scripts\python.exe examples\demo.py
) else (
    set OMP_WAIT_POLICY=PASSIVE
    .venv\Scripts\python.exe -m pytest -n auto --maxprocesses 4 --dist loadfile -m "not sweep" tests\native_kernels tests\llvm tests\runtime tests\exporting tests\report
)
exit /b %errorlevel%
