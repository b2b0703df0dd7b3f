"""The function that hands out the tasks of a parallel loop. One copy serves every kernel."""

from torchwick.kernels.ir.statements import Prototype
from torchwick.kernels.ir.values import BYTES, INT

SIGNATURE = Prototype((BYTES, INT, INT, BYTES, INT, INT, INT), INT, ())
STATE_WORDS = 4  # the turn, which starts at -1, and then the start, the stop and the counter of that turn's run

# The run of the tasks that belongs to each thread is visited in turn, this thread's own first. It ends with -1.
PARAMETERS = "ptr %state, i64 %thread, i64 %threads, ptr %counters, i64 %stride, i64 %count, i64 %worth_stealing"
BODY = """\
%start.place = getelementptr i64, ptr %state, i64 1
%stop.place = getelementptr i64, ptr %state, i64 2
%counter.place = getelementptr i64, ptr %state, i64 3
%first = load i64, ptr %state
%is_new = icmp slt i64 %first, 0
br i1 %is_new, label %leave, label %take
take:
%run.start = load i64, ptr %start.place
%run.stop = load i64, ptr %stop.place
%run.counter = load ptr, ptr %counter.place
%taken = atomicrmw add ptr %run.counter, i64 1 monotonic
%task = add i64 %run.start, %taken
%is_task = icmp slt i64 %task, %run.stop
br i1 %is_task, label %give, label %leave
give:
ret i64 %task
leave:
%last = load i64, ptr %state
%turn = add i64 %last, 1
store i64 %turn, ptr %state
%again = icmp slt i64 %turn, %threads
br i1 %again, label %visit, label %end
visit:
%sum = add i64 %thread, %turn
%owner = urem i64 %sum, %threads
%low = mul i64 %owner, %count
%high = add i64 %low, %count
%start = udiv i64 %low, %threads
%stop = udiv i64 %high, %threads
%place = mul i64 %owner, %stride
%counter = getelementptr i64, ptr %counters, i64 %place
store i64 %start, ptr %start.place
store i64 %stop, ptr %stop.place
store ptr %counter, ptr %counter.place
%seen = load atomic i64, ptr %counter monotonic, align 8
%reached = add i64 %start, %seen
%left = sub i64 %stop, %reached
%is_worth = icmp sge i64 %left, %worth_stealing
%is_own = icmp eq i64 %turn, 0
%joins = or i1 %is_own, %is_worth
br i1 %joins, label %take, label %leave
end:
ret i64 -1"""
