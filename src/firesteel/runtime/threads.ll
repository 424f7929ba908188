; Shares parallel loops among threads. `threads.py` explains how, and fills in the names in capitals.

; `range` holds the pieces of the current loop that are this member's and that nobody has taken: the first in its low
; half, the end in its high half. A thread claims pieces before it reads the loop, which cannot end until they are done.
; So a thread may stop anywhere, and go on during a later loop.
%Member = type {i64, i64, ptr, ptr, i64, [88 x i8]}  ; range, asleep, team, own thread, position, semaphore
%Loop = type {ptr, ptr, i64, i64, i64, i64}  ; body, closure, count, iterations a piece, fewest pieces taken, members
%Region = type {ptr, ptr, i64, ptr, i64}  ; step, its argument, threads, members (null if closed), time in steps
%State = type {i1, i1, i64, i64}  ; in a loop, opened a region for one loop, own threads, crowded until
; What threads write at once lies 128 bytes apart. The i64 counts the pieces that are not done. The first array of
; members is for PyTorch's threads, and the second for our own. Member 0 of each is the caller.
%Team = type {%Loop, [80 x i8], i64, [120 x i8], %Region, %State, [64 x i8], [2 x [$MOST x %Member]]}

@firesteel_forked = external global i8
@firesteel_allowed_threads = external global i64
@key = internal global i64 0
declare i32 @pytorchs_parallel_for(i64, i64, i64, ptr, ptr)
declare i32 @torch_get_num_threads(ptr)
declare i32 @pthread_key_create(ptr, ptr)
declare ptr @pthread_getspecific(i64)
declare i32 @pthread_setspecific(i64, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(ptr, ptr)
declare i32 @sem_init(ptr, i32, i32)
declare i32 @sem_wait(ptr)
declare i32 @sem_post(ptr)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
declare ptr @aligned_alloc(i64, i64)
declare ptr @memset(ptr, i32, i64)
declare void @free(ptr)

define i32 @start() nounwind {
  %error = call i32 @pthread_key_create(ptr @key, ptr @disband)
  ret i32 %error
}

; Calls `i1 step(argument)` until it returns false. Once a step has had a parallel loop, the rest share one region.
define void @firesteel_run_steps(ptr %step, ptr %argument) nounwind {
start:
  %key = load i64, ptr @key
  br label %next
next:
  %more = call i1 %step(ptr %argument)
  %team = call ptr @pthread_getspecific(i64 %key)
  %none = icmp eq ptr %team, null
  br i1 %none, label %serial, label %look
look:
  %opened.at = getelementptr %Team, ptr %team, i32 0, i32 5, i32 1
  %opened = load i1, ptr %opened.at
  store i1 false, ptr %opened.at
  %together = and i1 %opened, %more
  br i1 %together, label %rest, label %serial
serial:
  br i1 %more, label %next, label %done
rest:
  call void @region(ptr %team, ptr %step, ptr %argument)
  br label %done
done:
  ret void
}

; Calls `body(begin, end, closure)` on ranges that cover 0 to `count`. It has the signature of `torch_parallel_for`.
define i32 @firesteel_parallel_for(i64 %zero, i64 %count, i64 %grain, ptr %body, ptr %closure) nounwind {
start:
  %forked = load i1, ptr @firesteel_forked
  %small = icmp sle i64 %count, %grain
  %serial = or i1 %forked, %small
  br i1 %serial, label %alone, label %find
find:
  %team = call ptr @team()
  %none = icmp eq ptr %team, null
  br i1 %none, label %alone, label %found
found:
  %nested.at = getelementptr %Team, ptr %team, i32 0, i32 5, i32 0
  %nested = load i1, ptr %nested.at
  %threads = call i64 @thread_count()
  %single = icmp eq i64 %threads, 1
  %unaided = or i1 %nested, %single
  br i1 %unaided, label %alone, label %describe
describe:
  %excess = lshr i64 %count, 31
  %unit = add i64 %excess, 1
  %fewest = call i64 @divide_up(i64 %grain, i64 %unit)
  %grains = call i64 @divide_up(i64 %count, i64 %grain)
  %size = call i64 @llvm.smin.i64(i64 %threads, i64 %grains)
  %loop.0 = insertvalue %Loop poison, ptr %body, 0
  %loop.1 = insertvalue %Loop %loop.0, ptr %closure, 1
  %loop.2 = insertvalue %Loop %loop.1, i64 %count, 2
  %loop.3 = insertvalue %Loop %loop.2, i64 %unit, 3
  %loop.4 = insertvalue %Loop %loop.3, i64 %fewest, 4
  %loop = insertvalue %Loop %loop.4, i64 %size, 5
  store %Loop %loop, ptr %team
  %members.at = getelementptr %Team, ptr %team, i32 0, i32 4, i32 3
  %members = load ptr, ptr %members.at
  %closed = icmp eq ptr %members, null
  br i1 %closed, label %open, label %post
post:
  call i1 @share(ptr %team)
  ret i32 0
open:
  call void @region(ptr %team, ptr @share, ptr %team)
  %opened.at = getelementptr %Team, ptr %team, i32 0, i32 5, i32 1
  store i1 true, ptr %opened.at
  ret i32 0
alone:
  %any = icmp sgt i64 %count, 0
  br i1 %any, label %whole, label %done
whole:
  call void %body(i64 0, i64 %count, ptr %closure)
  br label %done
done:
  ret i32 0
}

; A step that deals the team's loop out to the members, works on it, and waits for the pieces that others took.
define internal i1 @share(ptr %team) nounwind {
start:
  %loop = load %Loop, ptr %team
  %count = extractvalue %Loop %loop, 2
  %unit = extractvalue %Loop %loop, 3
  %size = extractvalue %Loop %loop, 5
  %pieces = call i64 @divide_up(i64 %count, i64 %unit)
  %left.at = getelementptr %Team, ptr %team, i32 0, i32 2
  %nested.at = getelementptr %Team, ptr %team, i32 0, i32 5, i32 0
  %members.at = getelementptr %Team, ptr %team, i32 0, i32 4, i32 3
  %members = load ptr, ptr %members.at
  store i1 true, ptr %nested.at
  store atomic i64 %pieces, ptr %left.at monotonic, align 8
  br label %deal
deal:
  %k = phi i64 [0, %start], [%k.next, %deal]
  %first = phi i64 [0, %start], [%end, %deal]
  %k.next = add i64 %k, 1
  %scaled = mul i64 %pieces, %k.next
  %end = udiv i64 %scaled, %size
  %high = shl i64 %end, 32
  %range = or i64 %high, %first
  %member = getelementptr %Member, ptr %members, i64 %k
  store atomic i64 %range, ptr %member release, align 8
  %dealt = icmp eq i64 %k.next, %size
  br i1 %dealt, label %help, label %deal
help:
  call void @wake(ptr %members, i64 1, i64 %size)
  call void @work(ptr %team, ptr %members, i64 0)
  br label %check
check:
  %left = load atomic i64, ptr %left.at acquire, align 8
  %over = icmp eq i64 %left, 0
  br i1 %over, label %done, label %wait
wait:
  call void @await(ptr %members, ptr %left.at, i64 %left)
  br label %check
done:
  store i1 false, ptr %nested.at
  ret i1 false
}

; Runs a member's own pieces from the front, and then the others' from the back, a quarter of what is left at a time.
define internal void @work(ptr %team, ptr %members, i64 %me) nounwind {
start:
  %left.at = getelementptr %Team, ptr %team, i32 0, i32 2
  %fewest.at = getelementptr %Loop, ptr %team, i32 0, i32 4
  %size.at = getelementptr %Loop, ptr %team, i32 0, i32 5
  %fewest = load atomic i64, ptr %fewest.at monotonic, align 8
  %size = load atomic i64, ptr %size.at monotonic, align 8
  br label %visit
visit:
  %distance = phi i64 [0, %start], [%further, %onward]
  %own = icmp eq i64 %distance, 0
  %sum = add i64 %me, %distance
  %wrapped = urem i64 %sum, %size
  %position = select i1 %own, i64 %me, i64 %wrapped
  %member = getelementptr %Member, ptr %members, i64 %position
  br label %look
look:
  %finished = phi i64 [0, %visit], [%finished, %claim], [%total, %run]
  %range = load atomic i64, ptr %member monotonic, align 8
  %first = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %length = sub i64 %end, %first
  %empty = icmp eq i64 %length, 0
  br i1 %empty, label %drained, label %claim
claim:
  %quarter = lshr i64 %length, 2
  %wanted = call i64 @llvm.smax.i64(i64 %quarter, i64 %fewest)
  %taken = call i64 @llvm.smin.i64(i64 %wanted, i64 %length)
  %change = select i1 %own, i64 1, i64 -4294967296
  %delta = mul i64 %taken, %change
  %rest = add i64 %range, %delta
  %attempt = cmpxchg ptr %member, i64 %range, i64 %rest acquire monotonic
  %won = extractvalue {i64, i1} %attempt, 1
  br i1 %won, label %run, label %look
run:
  %loop = load %Loop, ptr %team
  %body = extractvalue %Loop %loop, 0
  %closure = extractvalue %Loop %loop, 1
  %count = extractvalue %Loop %loop, 2
  %unit = extractvalue %Loop %loop, 3
  %back = sub i64 %end, %taken
  %from = select i1 %own, i64 %first, i64 %back
  %to = add i64 %from, %taken
  %begin = mul i64 %from, %unit
  %beyond = mul i64 %to, %unit
  %stop = call i64 @llvm.smin.i64(i64 %beyond, i64 %count)
  call void %body(i64 %begin, i64 %stop, ptr %closure)
  %total = add i64 %finished, %taken
  br label %look
drained:
  %idle = icmp eq i64 %finished, 0
  br i1 %idle, label %onward, label %report
report:
  %before = atomicrmw sub ptr %left.at, i64 %finished acq_rel
  %last = icmp eq i64 %before, %finished
  br i1 %last, label %announce, label %onward
onward:
  %further = add i64 %distance, 1
  %round = icmp eq i64 %further, %size
  br i1 %round, label %done, label %visit
announce:
  call void @wake(ptr %members, i64 0, i64 1)
  br label %done
done:
  ret void
}

; What every thread but the caller does, until its range is -1. It shares the team, so that it sees a loop as nested.
define internal void @serve(ptr %team, ptr %members, i64 %me) nounwind {
start:
  %member = getelementptr %Member, ptr %members, i64 %me
  %key = load i64, ptr @key
  %former = call ptr @pthread_getspecific(i64 %key)
  call i32 @pthread_setspecific(i64 %key, ptr %team)
  br label %look
look:
  %range = load atomic i64, ptr %member acquire, align 8
  %first = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %empty = icmp eq i64 %first, %end
  br i1 %empty, label %idle, label %help
help:
  call void @work(ptr %team, ptr %members, i64 %me)
  br label %look
idle:
  %dismissed = icmp eq i64 %range, -1
  br i1 %dismissed, label %done, label %wait
wait:
  call void @await(ptr %member, ptr %member, i64 %range)
  br label %look
done:
  call i32 @pthread_setspecific(i64 %key, ptr %former)
  ret void
}
