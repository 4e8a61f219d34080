package history

import (
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/anishathalye/porcupine"
)

// session is the model of one session. Its parts are never changed in place.
type session struct {
	state State
	now   pendingContent
	// past holds each token that it may have had. A recovery goes back no further than safe.
	past []string
	safe point
	// line counts the rollbacks and recoveries that it has had.
	line   int
	points map[string]point
	// unreportedLoss means that files were lost, and no caller has been told yet.
	unreportedLoss bool
}

// pendingContent is content that a swap may still be writing. A copy with the memory finishes that
// swap, and one of the disk alone may have the token from before it.
type pendingContent struct {
	Content
	// before is the tokens that it may be replacing, between spaces.
	before string
	// instead is the content if the swap was requested but has not started. In a copy taken at that
	// instant, the start races with the loss of its caller, and may never happen.
	instead Content
}

func settled(content Content) pendingContent { return pendingContent{content, content.Token, content} }

// certain returns the content once its swap is known to have started.
func (h pendingContent) certain() pendingContent {
	h.instead = h.Content
	return h
}

// inMemory returns what a copy with the memory can end up holding. Each is one outcome of the
// race, so the first read of the copy rules the other out.
func (h pendingContent) inMemory() []pendingContent {
	if h.instead == h.Content {
		return []pendingContent{h}
	}
	return []pendingContent{h.certain(), settled(h.instead)}
}

func (h pendingContent) mayBe(found *Content) bool {
	return h.matches(found) || h.instead.matches(found)
}

// onDisk returns what a boot may find.
func (h pendingContent) onDisk() (all []pendingContent) {
	for token := range strings.SplitSeq(h.Token+" "+h.before, " ") {
		all = append(all, settled(Content{Token: token}))
	}
	return slices.Compact(all)
}

// point is a snapshot, and how long the past was when it was taken.
type point struct {
	pendingContent
	line, at int
}

var model = porcupine.NondeterministicModel{
	Init:  func() []any { return []any{session{}} },
	Equal: reflect.DeepEqual,
	Step: func(before, input, _ any) (all []any) {
		e := input.(Entry)
		for _, s := range before.(session).orWoken(e) {
			for _, after := range s.step(e) {
				for _, after := range after.orWoken(e) {
					all = append(all, after)
				}
			}
		}
		return all
	},
}

func (s session) orWoken(e Entry) []session {
	if e.disturbed && s.is(Paused, Suspended) {
		return []session{s, s.in(Running)}
	}
	return []session{s}
}

// step returns every state that the session can be in after an entry, or none if the entry is impossible.
func (s session) step(e Entry) []session {
	switch e.Outcome {
	case Missing:
		_, has := s.points[e.Snapshot]
		return s.when(s.state == absent || (e.Snapshot != "" && !has))
	case Undone:
		return s.when(s.seenAs(e.State))
	case Unsure:
		// Both outcomes share one past. Otherwise many such calls would multiply the states to track.
		return append(s.apply(e), s.remembering(e.Wrote))
	default:
		return s.apply(e)
	}
}

func (s session) apply(e Entry) []session {
	target, known := s.points[e.Snapshot]
	switch e.Kind {
	case Create:
		return s.in(Running).having(settled(*e.Found)).when(s.past == nil)
	case Get:
		return s.when(s.state != absent && s.seenAs(e.State))
	case Swap:
		return s.having(pendingContent{Content{e.Wrote, true}, s.now.Token, s.now.Content}).when(s.is(Running) && !s.unreportedLoss && s.now.matches(e.Found))
	case started:
		if s.now.Token == e.Wrote {
			s.now = s.now.certain()
		}
		return []session{s}
	case Told:
		s.unreportedLoss = false
		return []session{s}
	case Rewound:
		return []session{s}
	case written:
		if s.now.Token == e.Wrote {
			s.now = settled(s.now.Content)
		}
		return []session{s}
	case Pause:
		return s.in(Paused).when(s.is(Running, Paused))
	case Resume:
		return s.in(Running).when(s.is(Running, Paused))
	case Suspend:
		s.safe = s.point(s.now)
		return s.in(Suspended).when(s.is(Running, Paused, Suspended))
	case Restore:
		if s.is(Failed) {
			return s.in(Running).recovered(e)
		}
		return s.in(Running).when(s.is(Running, Suspended))
	case Snapshot:
		return s.snapshotted(e)
	case secured:
		if known && target.line == s.line && target.at > s.safe.at {
			s.safe = target
		}
		return []session{s}
	case DeleteSnapshot:
		if target == s.safe {
			s.safe = point{}
		}
		return s.withPoints(func(points map[string]point) { delete(points, e.Snapshot) }).when(known)
	case Rollback:
		// Until the next upload, storage may have only what came before.
		s.safe, s.line, s.unreportedLoss = point{}, s.line+1, false
		var all []session
		for _, held := range target.inMemory() {
			all = append(all, s.in(Running).having(held).when(known)...)
		}
		return all
	case Fork:
		return s.when(s.mayForkAs(e))
	case Delete:
		return session{past: []string{}}.when(s.state != absent)
	case Became:
		return s.in(e.State).when(s.state != absent)
	case Recovered:
		return slices.DeleteFunc(s.in(e.State).recovered(e), func(back session) bool {
			return !s.is(Failed) || (known && back.now.Token != target.Token && back.now.Token != target.instead.Token)
		})
	}
	return nil
}

func (s session) snapshotted(e Entry) (all []session) {
	taken := s.now.onDisk()
	if e.Full {
		taken = []pendingContent{s.now}
	}
	for _, held := range taken {
		all = append(all, s.withPoints(func(points map[string]point) { points[e.Snapshot] = s.point(held) }).when(s.is(Running, Paused))...)
	}
	return all
}

func (s session) mayForkAs(e Entry) bool {
	target, known := s.points[e.Snapshot]
	switch {
	case e.Snapshot != "":
		return known && target.mayBe(e.Found)
	case s.is(Failed):
		return slices.ContainsFunc(s.rewound(), func(back session) bool { return back.now.matches(e.Found) })
	default:
		return s.state != absent && s.now.matches(e.Found)
	}
}

// recovered returns all that a failed session may come back as. Unless the recovery has
// said that files were lost, it has those of the last swap.
func (s session) recovered(e Entry) (all []session) {
	if e.FilesLost {
		s.unreportedLoss = true
		return s.rewound()
	}
	for _, s.now = range append(s.now.onDisk(), s.now.inMemory()...) {
		all = append(all, s)
	}
	return all
}

// rewound returns all that a failed session may hold once its disk is lost.
func (s session) rewound() (all []session) {
	s.line++
	var choices []pendingContent
	if safe := s.safe.pendingContent; s.safe.at > 0 {
		safe.Remembered, safe.instead.Remembered = true, true
		choices = append(safe.onDisk(), safe.inMemory()...)
	}
	// After an earlier recovery, a swap replaced not the last token but the one gone back to.
	before := s.safe.Token
	for _, token := range s.past[s.safe.at:] {
		choices = append(choices, settled(Content{Token: token}), pendingContent{Content{token, true}, before, Content{token, true}})
		before += " " + token
	}
	for _, s.now = range choices {
		all = append(all, s)
	}
	return all
}

func (s session) point(held pendingContent) point { return point{held, s.line, len(s.past)} }

// seenAs allows for a crash, whose event comes only once the disk has been saved.
func (s session) seenAs(state State) bool {
	return state == "" || state == s.state || (state == Failed && s.is(Running, Paused))
}

func (c Content) matches(found *Content) bool { return found == nil || *found == c }

func (s session) is(states ...State) bool { return slices.Contains(states, s.state) }

func (s session) in(state State) session {
	s.state = state
	return s
}

func (s session) having(held pendingContent) session {
	s.now, s.past = held, append(slices.Clip(s.past), held.Token)
	return s
}

func (s session) remembering(token string) session {
	if token != "" && s.state != absent {
		s.past = append(slices.Clip(s.past), token)
	}
	return s
}

func (s session) withPoints(change func(map[string]point)) session {
	points := map[string]point{}
	maps.Copy(points, s.points)
	change(points)
	s.points = points
	return s
}

func (s session) when(possible bool) []session {
	if !possible {
		return nil
	}
	return []session{s}
}
