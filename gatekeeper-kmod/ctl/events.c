// SPDX-License-Identifier: MIT
/* Read the gatekeeper's events, once or as they come. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include "ctl.h"

#define FOLLOW_MICROSECONDS 100000
#define OBSERVE_MILLISECONDS 2000
/* The kernel stamps events with a faster clock, which may be a little off. */
#define SKEW_NANOSECONDS (NANOSECONDS / 100)
#define MOST_HELD 1024

/* Events wait here until their repeat count is final; the kernel's ring could overwrite them. */
static struct held {
	struct kd_event event;
	unsigned long dropped_before, due;
} held[MOST_HELD];

struct reader {
	/* Kept open, so that we never read a later gatekeeper, whose events start at 1 again. */
	int monitor;
	bool json;
	unsigned long next_sequence;
	/* Indices into `held`, to be taken modulo MOST_HELD. */
	unsigned long first, end;
};

static volatile sig_atomic_t stop_signal;

static void note_signal(int number)
{
	stop_signal = number;
}

static void catch_signal(int number)
{
	struct sigaction action = { .sa_handler = note_signal, .sa_flags = SA_RESETHAND }, before;

	if (!sigaction(number, NULL, &before) && before.sa_handler != SIG_IGN)
		sigaction(number, &action, NULL);
}

/*
 * The monotonic time at which an event's repeat count is final. The wall clock is read once, and an
 * event from the future counts as old, so setting the clock cannot prolong the wait.
 */
static unsigned long due_time(const struct kd_event *event)
{
	unsigned long age, window = KD_FOLD_NANOSECONDS + 2 * SKEW_NANOSECONDS;
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	age = now.tv_sec * NANOSECONDS + now.tv_nsec + SKEW_NANOSECONDS - event->nanoseconds;
	return event->access != KD_NOTICE && age < window ? monotonic_nanoseconds() + window - age
							  : 0;
}

static void print_oldest(struct reader *reader)
{
	struct held *oldest = &held[reader->first++ % MOST_HELD];
	struct kd_event fresh = { .sequence = oldest->event.sequence };

	if (!ioctl(reader->monitor, KD_GET_EVENT, &fresh) &&
	    fresh.sequence == oldest->event.sequence)
		oldest->event.count = fresh.count;
	if (oldest->dropped_before)
		print_dropped(oldest->dropped_before, &oldest->event, reader->json);
	print_event(&oldest->event, reader->json);
}

static void print_due(struct reader *reader, unsigned long now)
{
	while (reader->first != reader->end && held[reader->first % MOST_HELD].due <= now)
		print_oldest(reader);
}

/* Fetch at most MOST_HELD new events, in case they keep coming. Returns 0 or an errno value. */
static int collect(struct reader *reader)
{
	for (int i = 0; i < MOST_HELD; i++) {
		struct kd_event event = { .sequence = reader->next_sequence };

		if (ioctl(reader->monitor, KD_GET_EVENT, &event))
			return errno == ENOENT ? 0 : errno;
		if (reader->end - reader->first == MOST_HELD)
			print_oldest(reader);
		held[reader->end++ % MOST_HELD] =
			(struct held){ event, event.sequence - reader->next_sequence,
				       due_time(&event) };
		reader->next_sequence = event.sequence + 1;
	}
	return 0;
}

/* Print events until a signal arrives, the gatekeeper is unloaded, or the output fails. */
static void follow(struct reader *reader, json_t *observations)
{
	unsigned long next_look = 0;

	catch_signal(SIGINT);
	catch_signal(SIGTERM);
	do {
		print_due(reader, monotonic_nanoseconds());
		if (reader->json && monotonic_nanoseconds() >= next_look) {
			print_observations(reader->monitor, observations, false);
			next_look = deadline_after(OBSERVE_MILLISECONDS);
		}
		usleep(FOLLOW_MICROSECONDS);
	} while (!collect(reader) && !stop_signal && !ferror(stdout));
}

enum status command_events(const struct options *options)
{
	struct reader reader = { .monitor = open_monitor(),
				 .json = options->json,
				 .next_sequence = 1 };
	int error = reader.monitor < 0 ? errno : collect(&reader);
	json_t *observations = json_object();
	unsigned long count;

	if (error)
		return is_loaded(GATEKEEPER) ? no_answer(error) : FINE;
	setlinebuf(stdout);
	if (options->follow)
		follow(&reader, observations);
	print_due(&reader, -1UL);
	if (options->json) {
		print_observations(reader.monitor, observations, true);
		print_profile(reader.monitor);
	} else if ((count = count_observations(reader.monitor))) {
		fail(FINE,
		     "an audit or a profile has also made %lu observations; --json gives them, for kofferdam learn",
		     count);
	}
	if (stop_signal)
		raise(stop_signal);
	return FINE;
}
