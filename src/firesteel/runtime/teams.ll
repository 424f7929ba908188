; The second half of `threads.ll`: where a team's threads come from, and how they wait.

; Calls `i1 step(argument)` until it returns false, while other threads stand by for parallel loops.
define internal void @region(ptr %team, ptr %step, ptr %argument) nounwind {
start:
  %threads = call i64 @thread_count()
  %region.at = getelementptr %Team, ptr %team, i32 0, i32 4
  %members.at = getelementptr %Region, ptr %region.at, i32 0, i32 3
  %hired.at = getelementptr %Team, ptr %team, i32 0, i32 5, i32 2
  %until.at = getelementptr %Team, ptr %team, i32 0, i32 5, i32 3
  %until = load i64, ptr %until.at
  %opened = call i64 @now()
  %crowded = icmp slt i64 %opened, %until
  %which = zext i1 %crowded to i64
  %members = getelementptr %Team, ptr %team, i32 0, i32 7, i64 %which
  %region.0 = insertvalue %Region zeroinitializer, ptr %step, 0
  %region.1 = insertvalue %Region %region.0, ptr %argument, 1
  %region.2 = insertvalue %Region %region.1, i64 %threads, 2
  %region = insertvalue %Region %region.2, ptr %members, 3
  store %Region %region, ptr %region.at
  br i1 %crowded, label %own, label %borrow
own:
  %hired = load i64, ptr %hired.at
  %enough = icmp sle i64 %threads, %hired
  br i1 %enough, label %lead, label %hire
hire:
  call i32 @pytorchs_parallel_for(i64 0, i64 %threads, i64 1, ptr @hire, ptr %members)
  store i64 %threads, ptr %hired.at
  br label %lead
lead:
  %more = call i1 %step(ptr %argument)
  br i1 %more, label %lead, label %done
borrow:
  call void @set_ranges(ptr %members, i64 %threads, i64 0)
  call i32 @pytorchs_parallel_for(i64 0, i64 %threads, i64 1, ptr @enter, ptr %team)
  %closed = call i64 @now()
  %inside.at = getelementptr %Region, ptr %region.at, i32 0, i32 4
  %inside = load i64, ptr %inside.at
  %elapsed = sub i64 %closed, %opened
  %stall = sub i64 %elapsed, %inside
  %stalled = icmp sgt i64 %stall, $STALL
  br i1 %stalled, label %avoid, label %done
avoid:
  %forgiven = sub i64 %closed, $ALLOWANCE
  %base = call i64 @llvm.smax.i64(i64 %until, i64 %forgiven)
  %counted = call i64 @llvm.smin.i64(i64 %stall, i64 $LONGEST_STALL)
  %penalty = mul i64 %counted, $PENALTY
  %later = add i64 %base, %penalty
  store i64 %later, ptr %until.at
  br label %done
done:
  store ptr null, ptr %members.at
  ret void
}

; Each of PyTorch's threads runs this. The first is the caller.
define internal void @enter(i64 %me, i64 %end, ptr %team) nounwind {
start:
  %region.at = getelementptr %Team, ptr %team, i32 0, i32 4
  %members = getelementptr %Team, ptr %team, i32 0, i32 7, i32 0
  switch i64 %me, label %serve [i64 0, label %begin]
serve:
  call void @serve(ptr %team, ptr %members, i64 %me)
  ret void
begin:
  %region = load %Region, ptr %region.at
  %step = extractvalue %Region %region, 0
  %argument = extractvalue %Region %region, 1
  %threads = extractvalue %Region %region, 2
  %began = call i64 @now()
  br label %lead
lead:
  %more = call i1 %step(ptr %argument)
  br i1 %more, label %lead, label %dismiss
dismiss:
  call void @set_ranges(ptr %members, i64 %threads, i64 -1)
  call void @wake(ptr %members, i64 1, i64 %threads)
  %ended = call i64 @now()
  %inside = sub i64 %ended, %began
  %inside.at = getelementptr %Region, ptr %region.at, i32 0, i32 4
  store i64 %inside, ptr %inside.at
  ret void
}

; Each of PyTorch's threads starts its own stand-in, which so inherits its cores. A team can do without any that fails.
define internal void @hire(i64 %me, i64 %end, ptr %members) nounwind {
start:
  %member = getelementptr %Member, ptr %members, i64 %me
  %thread.at = getelementptr %Member, ptr %member, i32 0, i32 3
  %thread = load ptr, ptr %thread.at
  %vacant = icmp eq ptr %thread, null
  %helper = icmp ne i64 %me, 0
  %wanted = and i1 %vacant, %helper
  br i1 %wanted, label %create, label %done
create:
  %error = call i32 @pthread_create(ptr %thread.at, ptr null, ptr @stand_in, ptr %member)
  switch i32 %error, label %failed [i32 0, label %done]
failed:
  store ptr null, ptr %thread.at
  br label %done
done:
  ret void
}

define internal ptr @stand_in(ptr %member) nounwind {
  %team.at = getelementptr %Member, ptr %member, i32 0, i32 2
  %me.at = getelementptr %Member, ptr %member, i32 0, i32 4
  %team = load ptr, ptr %team.at
  %me = load i64, ptr %me.at
  %members = getelementptr %Team, ptr %team, i32 0, i32 7, i32 1
  call void @serve(ptr %team, ptr %members, i64 %me)
  ret ptr null
}

; This thread's team, which is made on first use; null if there is no memory for it.
define internal ptr @team() nounwind {
start:
  %key = load i64, ptr @key
  %known = call ptr @pthread_getspecific(i64 %key)
  %missing = icmp eq ptr %known, null
  br i1 %missing, label %allocate, label %done
allocate:
  %beyond = getelementptr %Team, ptr null, i32 1
  %bytes = ptrtoint ptr %beyond to i64
  %team = call ptr @aligned_alloc(i64 128, i64 %bytes)
  %failed = icmp eq ptr %team, null
  br i1 %failed, label %done, label %clear
clear:
  call ptr @memset(ptr %team, i32 0, i64 %bytes)
  call i32 @pthread_setspecific(i64 %key, ptr %team)
  %members = getelementptr %Team, ptr %team, i32 0, i32 7
  br label %enrol
enrol:
  %k = phi i64 [0, %clear], [%k.next, %enrol]
  %k.next = add i64 %k, 1
  %team.at = getelementptr %Member, ptr %members, i64 %k, i32 2
  %position.at = getelementptr %Member, ptr %members, i64 %k, i32 4
  %semaphore = getelementptr %Member, ptr %members, i64 %k, i32 5
  %position = urem i64 %k, $MOST
  store ptr %team, ptr %team.at
  store i64 %position, ptr %position.at
  call i32 @sem_init(ptr %semaphore, i32 0, i32 0)
  %arrays = udiv i64 %k.next, $MOST
  switch i64 %arrays, label %enrol [i64 2, label %done]
done:
  %result = phi ptr [%known, %start], [null, %allocate], [%team, %enrol]
  ret ptr %result
}

; Runs when a thread that has a team ends. A forked child has none of the team's threads.
define internal void @disband(ptr %team) nounwind {
start:
  %members = getelementptr %Team, ptr %team, i32 0, i32 7, i32 1
  %forked = load i1, ptr @firesteel_forked
  br i1 %forked, label %done, label %dismiss
dismiss:
  call void @set_ranges(ptr %members, i64 $MOST, i64 -1)
  call void @wake(ptr %members, i64 1, i64 $MOST)
  br label %look
look:
  %k = phi i64 [0, %dismiss], [%k.next, %next]
  %thread.at = getelementptr %Member, ptr %members, i64 %k, i32 3
  %thread = load ptr, ptr %thread.at
  %vacant = icmp eq ptr %thread, null
  br i1 %vacant, label %next, label %join
join:
  call i32 @pthread_join(ptr %thread, ptr null)
  br label %next
next:
  %k.next = add i64 %k, 1
  switch i64 %k.next, label %look [i64 $MOST, label %done]
done:
  call void @free(ptr %team)
  ret void
}

define internal void @set_ranges(ptr %members, i64 %count, i64 %range) nounwind {
start:
  br label %set
set:
  %k = phi i64 [0, %start], [%k.next, %set]
  %member = getelementptr %Member, ptr %members, i64 %k
  store atomic i64 %range, ptr %member release, align 8
  %k.next = add i64 %k, 1
  %more = icmp slt i64 %k.next, %count
  br i1 %more, label %set, label %done
done:
  ret void
}

; Waits for `word` to differ from `old`, or returns early. It spins, then offers its core between spins, then sleeps.
define internal void @await(ptr %member, ptr %word, i64 %old) nounwind {
start:
  br label %spin
spin:
  %spins = phi i8 [1, %start], [%spins.next, %pause], [1, %patient], [1, %yield]
  %since = phi i64 [0, %start], [%since, %pause], [%began, %patient], [%began, %yield]
  %seen = load atomic i64, ptr %word monotonic, align 8
  %same = icmp eq i64 %seen, %old
  br i1 %same, label %pause, label %done
pause:
  call void $PAUSE
  %spins.next = add i8 %spins, 1
  switch i8 %spins.next, label %spin [i8 64, label %time]
time:
  %now = call i64 @now()
  %fresh = icmp eq i64 %since, 0
  %began = select i1 %fresh, i64 %now, i64 %since
  %waited = sub i64 %now, %began
  %tired = icmp sgt i64 %waited, $SLEEP_AFTER
  br i1 %tired, label %doze, label %patient
patient:
  %polite = icmp sgt i64 %waited, $YIELD_AFTER
  br i1 %polite, label %yield, label %spin
yield:
  call i32 @sched_yield()
  br label %spin
doze:
  %asleep.at = getelementptr %Member, ptr %member, i32 0, i32 1
  %semaphore = getelementptr %Member, ptr %member, i32 0, i32 5
  store atomic i64 1, ptr %asleep.at monotonic, align 8
  fence seq_cst
  %latest = load atomic i64, ptr %word monotonic, align 8
  %still = icmp eq i64 %latest, %old
  br i1 %still, label %sleep, label %rise
sleep:
  call i32 @sem_wait(ptr %semaphore)
  br label %rise
rise:
  store atomic i64 0, ptr %asleep.at monotonic, align 8
  br label %done
done:
  ret void
}

; Wakes the sleepers among the members from `first` to `end`, after a change to the words that they wait for.
define internal void @wake(ptr %members, i64 %first, i64 %end) nounwind {
start:
  fence seq_cst
  br label %next
next:
  %k = phi i64 [%first, %start], [%k.next, %look], [%k.next, %post]
  %more = icmp slt i64 %k, %end
  br i1 %more, label %look, label %done
look:
  %k.next = add i64 %k, 1
  %asleep.at = getelementptr %Member, ptr %members, i64 %k, i32 1
  %asleep = load atomic i64, ptr %asleep.at monotonic, align 8
  switch i64 %asleep, label %post [i64 0, label %next]
post:
  store atomic i64 0, ptr %asleep.at seq_cst, align 8
  %semaphore = getelementptr %Member, ptr %members, i64 %k, i32 5
  call i32 @sem_post(ptr %semaphore)
  br label %next
done:
  ret void
}

define internal i64 @thread_count() nounwind {
  %answer = alloca i32
  call i32 @torch_get_num_threads(ptr %answer)
  %narrow = load i32, ptr %answer
  %threads = zext i32 %narrow to i64
  %allowed = load i64, ptr @firesteel_allowed_threads
  %capped = call i64 @llvm.smin.i64(i64 %threads, i64 %allowed)
  ret i64 %capped
}

; In nanoseconds.
define internal i64 @now() nounwind {
  %answer = alloca {i64, i64}
  call i32 @clock_gettime(i32 $CLOCK, ptr %answer)
  %time = load {i64, i64}, ptr %answer
  %seconds = extractvalue {i64, i64} %time, 0
  %fraction = extractvalue {i64, i64} %time, 1
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %fraction
  ret i64 %total
}

define internal i64 @divide_up(i64 %dividend, i64 %divisor) nounwind {
  %below = sub i64 %dividend, 1
  %quotient = udiv i64 %below, %divisor
  %result = add i64 %quotient, 1
  ret i64 %result
}
