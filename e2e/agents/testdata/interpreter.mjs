import assert from 'node:assert/strict'
import { Sandbox } from '@e2b/code-interpreter'

const box = await Sandbox.create()
await box.runCode('x = "ünï" * 2')
await box.pause()
await box.connect()
assert.equal((await box.runCode('x')).text, 'ünïünï')
assert.deepEqual((await box.runCode('echo $USER', { language: 'bash' })).logs.stdout, ['user\n'])
const plot = await box.runCode('import matplotlib.pyplot as plt\nplt.bar([1], [2]);')
assert.equal(Buffer.from(plot.results[0].png, 'base64').subarray(1, 4).toString(), 'PNG')
await assert.rejects(box.runCode('1', { language: 'java' }))
await box.kill()
console.log('passed')
// The package leaves the timer of a refused request running.
process.exit(0)
